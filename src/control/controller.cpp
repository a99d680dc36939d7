#include "control/controller.h"

namespace rollmesh::control {

void run(const spec::Graph& graph, const Tasks& tasks, const Pool& pool,
         const flow::Monitor& monitor) {
  std::vector<flow::Node> nodes;
  for (const spec::Call& call : graph.calls) {
    nodes.push_back({.name = call.name,
                     .task = tasks.at(call.name).get(),
                     .lane = call.model.empty() ? 0 : 1 + std::ssize(nodes)});
  }
  const auto poll = [&] {
    pool.check();
    if (monitor.poll) monitor.poll();
  };
  flow::execute(nodes, graph.edges, {poll, monitor.trace});
}

}  // namespace rollmesh::control
