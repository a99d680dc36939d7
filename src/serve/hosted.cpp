#include "serve/hosted.h"

namespace rollmesh::serve {

Program load_hosted(const control::WorkerGroup& group, const std::string& description) {
  group.all("load", {description}).get();
  return {group, "stage"};
}

control::Calls hosted_calls(control::Worker& worker, OpenStage open) {
  const auto loop = std::make_shared<OpenStage::result_type>();
  control::Calls calls;
  calls["load"] = [loop, open = std::move(open)](const control::Request& request) {
    *loop = open(request.arguments());
  };
  calls["stage"] = [loop, &worker](control::Request& request) {
    Station station(worker, request);
    (*loop)(station);
  };
  return calls;
}

}  // namespace rollmesh::serve
