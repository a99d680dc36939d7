#include "control/controller.h"

namespace rollmesh::control {

void run_graph(const schema::Graph& graph, const Tasks& tasks, const WorkerPool& pool,
               const dataflow::ExecutionHooks& hooks) {
  std::vector<dataflow::Node> nodes;
  for (const schema::GraphNode& node : graph.nodes) {
    nodes.push_back({.name = node.name,
                     .task = tasks.at(node.name).get(),
                     .lane = node.waits_for_workers() ? 1 + std::ssize(nodes) : 0});
  }
  const auto poll = [&] {
    pool.check_failure();
    if (hooks.poll) hooks.poll();
  };
  dataflow::execute(nodes, graph.edges, {poll, hooks.trace});
}

}  // namespace rollmesh::control
