#pragma once

#include <map>
#include <memory>
#include <string>

#include "flow/executor.h"
#include "spec/graph.h"
#include "spec/plan.h"

namespace rollmesh::control {

// What the layers above implement for each call of their graphs.
using Call = flow::Task;
using Calls = std::map<std::string, std::unique_ptr<Call>>;

// Runs a graph to its end: calls that use a model on the worker that the plan gives them, and the
// others on this thread. A failure on a worker names the worker and the call.
void run(const spec::Graph& graph, const spec::Plan& plan, const Calls& calls,
         const flow::Monitor& monitor = {});

}  // namespace rollmesh::control
