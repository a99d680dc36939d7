#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "dataflow/executor.h"
#include "schema/rollout.h"

namespace rollmesh::algorithms {

using Rewards = std::vector<std::optional<double>>;  // one per sample

// What a run asks of the program around it. All of it is called on the thread that started the run.
struct RunCallbacks {
  std::function<std::optional<schema::Batch>()> next_batch;
  dataflow::Monitor monitor;
  // Several groups may be out at a time. `receive_rewards` answers for the oldest, after a short
  // wait at most, with nothing if it is not done.
  std::function<void(const schema::Group&)> request_rewards;
  std::function<std::optional<Rewards>()> receive_rewards;
  // Likewise for turns, but in any order. A reply is the turn with the tokens that follow it.
  std::function<void(const schema::Turn&)> request_reply;
  std::function<std::optional<schema::Turn>()> receive_reply;
};

using OnStep = std::function<void(schema::StepRecord)>;

}  // namespace rollmesh::algorithms
