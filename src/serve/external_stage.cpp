#include "serve/external_stage.h"

namespace rollmesh::serve {

StageProgram load_external_stage(const control::WorkerGroup& group,
                                 const std::string& description) {
  group.run_on_all("load", {description}).get();
  return {group, "stage"};
}

control::CommandHandlers external_stage_handlers(control::Worker& worker, OpenStage open) {
  const auto loop = std::make_shared<OpenStage::result_type>();
  control::CommandHandlers calls;
  calls["load"] = [loop, open = std::move(open)](const control::Command& request) {
    *loop = open(request.arguments());
  };
  calls["stage"] = [loop, &worker](control::Command& request) {
    StageRuntime station(worker, request);
    (*loop)(station);
  };
  return calls;
}

}  // namespace rollmesh::serve
