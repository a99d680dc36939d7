#include "serve/external_stage.h"

namespace rollmesh::serve {

StageProgram load_external_stage(const control::WorkerGroup& group,
                                 const std::string& description) {
  group.run_on_all("load", {description}).get();
  return {group, "stage"};
}

control::CommandHandlers external_stage_handlers(control::Worker& worker, StageLoader load) {
  const auto loop = std::make_shared<StageLoader::result_type>();
  control::CommandHandlers handlers;
  handlers["load"] = [loop, load = std::move(load)](const control::Command& command) {
    *loop = load(command.arguments());
  };
  handlers["stage"] = [loop, &worker](control::Command& command) {
    StageRuntime runtime(worker, command);
    (*loop)(runtime);
  };
  return handlers;
}

}  // namespace rollmesh::serve
