#pragma once

#include "serve/replica_handle.h"
#include "serve/stage_runtime.h"

// A stage whose computation is supplied by the program that embeds the worker, such as a stage
// written in Python. This file has the controller's side and the worker's side.
namespace rollmesh::serve {

// Loads the stage that `description` specifies, and returns the function that runs its main loop.
using StageLoader =
    std::function<std::function<void(StageRuntime&)>(const std::string& description)>;

// Loads the stage on `group`, which must be a single worker, and waits until it is ready.
StageProgram load_external_stage(const control::WorkerGroup& group, const std::string& description);

// The worker's handlers for the commands that load the stage and run it.
control::CommandHandlers external_stage_handlers(control::Worker& worker, StageLoader load);

}  // namespace rollmesh::serve
