#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "dataflow/executor.h"
#include "schema/rollout.h"

namespace rollmesh::algorithms {

using Rewards = std::vector<std::optional<double>>;  // one per episode of a group

// How a run gets batches, rewards and replies from the program that started it, usually Python.
// Every callback but `receive_group` is called on the thread that started the run.
struct RunCallbacks {
  // Returns the next batch, or std::nullopt to end the run.
  std::function<std::optional<schema::Batch>()> next_batch;
  dataflow::ExecutionHooks hooks;
  // Several groups may await their rewards at once. `receive_rewards` returns the oldest group's
  // rewards, or nothing if they are not ready after a short wait.
  std::function<void(const schema::Group&)> request_rewards;
  std::function<std::optional<Rewards>()> receive_rewards;
  // Tools and environments reply to samples' turns in any order. `receive_reply` returns a turn
  // whose `tokens` are the reply, or nothing if none is ready after a short wait.
  std::function<void(const schema::Turn&)> request_reply;
  std::function<std::optional<schema::Turn>()> receive_reply;
  // If set, agents sample the groups, and the batches' own groups are only counted. The first call
  // with a batch's number says that the sampler has the weights for that batch. Returns a group of
  // the batch with its `index`, or nothing if none is complete after a short wait.
  std::function<std::optional<schema::Group>(int64_t batch)> receive_group;
};

using OnStep = std::function<void(schema::StepRecord)>;
using OnGroup = std::function<void(schema::Group)>;

}  // namespace rollmesh::algorithms
