#include "control/controller.h"

#include <deque>

#include "base/error.h"

namespace rollmesh::control {
namespace {

class WorkerCall final : public flow::Task {
 public:
  WorkerCall(Call& call, const std::string& name, int64_t worker)
      : call_(call), origin_(concat("`", name, "` failed on worker ", worker, ": ")) {}

  void fire(flow::Ports& ports) override {
    try {
      call_.fire(ports);
    } catch (const InputError& error) {
      throw InputError(origin_ + error.what());
    } catch (const std::exception& error) {
      throw std::runtime_error(origin_ + error.what());
    }
  }

 private:
  Call& call_;
  std::string origin_;
};

}  // namespace

void run(const spec::Graph& graph, const spec::Plan& plan, const Calls& calls,
         const flow::Monitor& monitor) {
  std::deque<WorkerCall> placed;
  std::vector<flow::Node> nodes;
  for (const spec::Call& call : graph.calls) {
    Call& task = *calls.at(call.name);
    if (call.model.empty()) {
      nodes.push_back({.name = call.name, .task = &task, .lane = 0});
      continue;
    }
    const std::vector<int64_t>& mesh = plan.calls.at(call.name).mesh;
    if (mesh.size() != 1) {
      throw InputError(concat("`", call.name, "` is placed on ", mesh.size(),
                              " workers, but a call runs on one. Give it one worker."));
    }
    nodes.push_back({.name = call.name,
                     .task = &placed.emplace_back(task, call.name, mesh.front()),
                     .lane = 1 + mesh.front()});
  }
  flow::execute(nodes, graph.edges, monitor);
}

}  // namespace rollmesh::control
