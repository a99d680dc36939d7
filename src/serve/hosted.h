#pragma once

#include "serve/replica.h"
#include "serve/station.h"

// Both ends of a stage that the program around the worker computes.
namespace rollmesh::serve {

// Loads the stage that the text describes, and returns its loop.
using OpenStage = std::function<std::function<void(Station&)>(const std::string& description)>;

// The group is one worker.
Program load_hosted(const control::WorkerGroup& group, const std::string& description);

control::Calls hosted_calls(control::Worker& worker, OpenStage open);

}  // namespace rollmesh::serve
