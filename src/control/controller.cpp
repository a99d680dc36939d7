#include "control/controller.h"

namespace rollmesh::control {

void run(const schema::Graph& graph, const Tasks& tasks, const WorkerPool& pool,
         const dataflow::Monitor& monitor) {
  std::vector<dataflow::Node> nodes;
  for (const schema::Call& call : graph.calls) {
    nodes.push_back({.name = call.name,
                     .task = tasks.at(call.name).get(),
                     .lane = call.model.empty() ? 0 : 1 + std::ssize(nodes)});
  }
  const auto poll = [&] {
    pool.check();
    if (monitor.poll) monitor.poll();
  };
  dataflow::execute(nodes, graph.edges, {poll, monitor.trace});
}

}  // namespace rollmesh::control
