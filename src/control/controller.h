#pragma once

#include <map>
#include <memory>
#include <string>

#include "control/worker_pool.h"
#include "dataflow/executor.h"
#include "schema/graph.h"

namespace rollmesh::control {

// The task that the controller runs for each node of a graph, by the node's name.
using Tasks = std::map<std::string, std::unique_ptr<dataflow::Task>>;

// Runs a graph on the controller until it ends, or throws the pool's failure. Each node that blocks
// on workers (`GraphNode::waits_for_workers`) gets its own thread, and the other nodes run on the
// calling thread.
void run_graph(const schema::Graph& graph, const Tasks& tasks, const WorkerPool& pool,
               const dataflow::ExecutionHooks& hooks = {});

}  // namespace rollmesh::control
