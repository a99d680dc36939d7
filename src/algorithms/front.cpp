#include "algorithms/front.h"

#include <cmath>
#include <utility>

namespace rollmesh::algorithms {

spec::Graph sampling_graph(const std::vector<spec::Call>& rest, int64_t groups) {
  spec::Graph graph = {
      .calls = {{"rows", ""}, {"generate", "policy"}, {"reward", ""}, {"collect", ""}},
      .edges = {{.from = "rows", .to = "generate", .item = spec::items::batch}}};
  graph.calls.insert(graph.calls.end(), rest.begin(), rest.end());
  for (std::size_t to = 2; to < graph.calls.size(); ++to) {
    graph.edges.push_back({.from = graph.calls[to - 1].name,
                           .to = graph.calls[to].name,
                           .item = spec::items::group,
                           .credits = groups});
  }
  return graph;
}

std::unique_ptr<flow::Task> edit_groups(std::function<void(spec::Group&)> edit) {
  return flow::make_task([edit = std::move(edit)](flow::Ports& ports) {
    auto group = ports.take<spec::Group>(spec::items::group);
    edit(group);
    ports.emit(spec::items::group, std::move(group));
  });
}

control::Tasks front_tasks(const Front& front) {
  control::Tasks tasks;
  tasks["rows"] = flow::make_task([&front](flow::Ports& ports) {
    if (std::optional<spec::Batch> batch = front.next_batch()) {
      ports.emit(spec::items::batch, std::move(*batch));
    } else {
      ports.finish();
    }
  });
  tasks["reward"] = edit_groups(front.request_rewards);
  tasks["collect"] = flow::make_task([&front](flow::Ports& ports) {
    const std::optional<Rewards> rewards = front.receive_rewards();
    if (!rewards) return;
    auto group = ports.take<spec::Group>(spec::items::group);
    for (std::size_t index = 0; index < group.samples.size(); ++index) {
      const std::optional<double>& reward = rewards->at(index);
      group.samples[index].reward = reward && std::isfinite(*reward) ? reward : std::nullopt;
    }
    ports.emit(spec::items::group, std::move(group));
  });
  return tasks;
}

}  // namespace rollmesh::algorithms
