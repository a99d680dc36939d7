#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "control/controller.h"
#include "spec/rollout.h"

namespace rollmesh::algorithms {

using Rewards = std::vector<std::optional<double>>;  // one per sample

// What a run asks of the program around it. All of it is called on the thread that started the run.
struct Front {
  std::function<std::optional<spec::Batch>()> next_batch;
  // Several groups may be out at a time. `receive_rewards` answers for the oldest, after a short
  // wait at most, with nothing if it is not done.
  std::function<void(const spec::Group&)> request_rewards;
  std::function<std::optional<Rewards>()> receive_rewards;
  flow::Monitor monitor;
};

// rows -> generate -> reward -> collect, and then each group through the calls of `rest`. Every
// link has room for `groups`, so that a slow call holds up none before it.
spec::Graph sampling_graph(const std::vector<spec::Call>& rest, int64_t groups);

// That graph's `rows`, `reward` and `collect`.
control::Tasks front_tasks(const Front& front);

// A call that edits each `group` and passes it on.
std::unique_ptr<flow::Task> edit_groups(std::function<void(spec::Group&)> edit);

}  // namespace rollmesh::algorithms
