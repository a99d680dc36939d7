#include "algorithms/front.h"

#include <cmath>
#include <utility>

namespace rollmesh::algorithms {

std::unique_ptr<control::Call> edit_groups(std::function<void(spec::Group&)> edit) {
  return flow::make_task([edit = std::move(edit)](flow::Ports& ports) {
    auto group = ports.take<spec::Group>(spec::items::group);
    edit(group);
    ports.emit(spec::items::group, std::move(group));
  });
}

control::Calls front_calls(const Front& front) {
  control::Calls calls;
  calls["rows"] = flow::make_task([&front](flow::Ports& ports) {
    if (std::optional<spec::Batch> batch = front.next_batch()) {
      ports.emit(spec::items::batch, std::move(*batch));
    } else {
      ports.finish();
    }
  });
  calls["reward"] = edit_groups([&front](spec::Group& group) {
    const std::vector<std::optional<double>> rewards = front.reward(group);
    for (std::size_t index = 0; index < group.samples.size(); ++index) {
      const std::optional<double>& reward = rewards.at(index);
      group.samples[index].reward = reward && std::isfinite(*reward) ? reward : std::nullopt;
    }
  });
  return calls;
}

}  // namespace rollmesh::algorithms
