#pragma once

#include <map>
#include <memory>
#include <string>

#include "control/worker_pool.h"
#include "dataflow/executor.h"
#include "schema/graph.h"

namespace rollmesh::control {

// The controller's end of each call of a graph.
using Tasks = std::map<std::string, std::unique_ptr<dataflow::Task>>;

// Runs a graph to its end, or to the pool's failure. A call that uses a model waits for workers, so
// it has a thread of its own. The others run on this one.
void run(const schema::Graph& graph, const Tasks& tasks, const WorkerPool& pool,
         const dataflow::Monitor& monitor = {});

}  // namespace rollmesh::control
