#include "algorithms/turns.h"

#include <deque>

#include "algorithms/front.h"

namespace rollmesh::algorithms {

std::unique_ptr<flow::Task> before_first_group(Action action) {
  return edit_groups(
      [action = std::move(action), left = int64_t{0}](const spec::Group& group) mutable {
        if (left == 0) {
          action();
          left = group.batch_size;
        }
        --left;
      });
}

std::unique_ptr<flow::Task> after_last_group(Action action) {
  return flow::make_task([action = std::move(action), held = std::deque<spec::Group>(),
                          is_open = false](flow::Ports& ports) mutable {
    const auto& newest = ports.peek<spec::Group>(spec::items::group);
    if (!is_open && std::ssize(held) + 1 < newest.batch_size) {
      held.push_back(ports.take<spec::Group>(spec::items::group));
      return;
    }
    if (!is_open) action();
    // The last group stays on its edge, and so fires this once for each of the others.
    is_open = !held.empty();
    if (is_open) {
      ports.emit(spec::items::group, std::move(held.front()));
      held.pop_front();
    } else {
      ports.emit(spec::items::group, ports.take<spec::Group>(spec::items::group));
    }
  });
}

std::unique_ptr<flow::Task> before_weights(Action action) {
  return flow::make_task([action = std::move(action)](flow::Ports& ports) {
    action();
    ports.drop(spec::items::weights);
    ports.emit(spec::items::weights, {});
  });
}

}  // namespace rollmesh::algorithms
