#include "control/controller.h"

namespace rollmesh::control {

void run_graph(const schema::Graph& graph, const Tasks& tasks, const WorkerPool& pool,
               const dataflow::ExecutionHooks& monitor) {
  std::vector<dataflow::Node> nodes;
  for (const schema::GraphNode& node : graph.nodes) {
    nodes.push_back({.name = node.name,
                     .task = tasks.at(node.name).get(),
                     .lane = node.waits_for_workers() ? 1 + std::ssize(nodes) : 0});
  }
  const auto poll = [&] {
    pool.check_failure();
    if (monitor.poll) monitor.poll();
  };
  dataflow::execute(nodes, graph.edges, {poll, monitor.trace});
}

}  // namespace rollmesh::control
