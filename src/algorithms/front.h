#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "flow/executor.h"
#include "spec/rollout.h"

namespace rollmesh::algorithms {

using Rewards = std::vector<std::optional<double>>;  // one per sample

// What a run asks of the program around it. All of it is called on the thread that started the run.
struct Front {
  std::function<std::optional<spec::Batch>()> next_batch;
  flow::Monitor monitor;
  // Several groups may be out at a time. `receive_rewards` answers for the oldest, after a short
  // wait at most, with nothing if it is not done.
  std::function<void(const spec::Group&)> request_rewards;
  std::function<std::optional<Rewards>()> receive_rewards;
  // Likewise for turns, but in any order. A reply is the turn with the tokens that follow it.
  std::function<void(const spec::Turn&)> request_reply;
  std::function<std::optional<spec::Turn>()> receive_reply;
};

using Observe = std::function<void(spec::Record)>;

}  // namespace rollmesh::algorithms
