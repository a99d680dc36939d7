#pragma once

#include "serve/replica_handle.h"
#include "serve/stage_runtime.h"

// Both ends of a stage that the program around the worker computes.
namespace rollmesh::serve {

// Loads the stage that the text describes, and returns its loop.
using OpenStage = std::function<std::function<void(StageRuntime&)>(const std::string& description)>;

// The group is one worker.
StageProgram load_external_stage(const control::WorkerGroup& group, const std::string& description);

control::CommandHandlers external_stage_handlers(control::Worker& worker, OpenStage open);

}  // namespace rollmesh::serve
