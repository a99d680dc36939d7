#pragma once

#include <map>

#include "schema/graph.h"

// Describes each algorithm's dataflow graph, for both the engine and the planner.
// docs/internals/runtime.md has a diagram.
namespace rollmesh::schema {

// The names of the model calls. They are also the keys of a recipe's `placement`.
namespace call_names {
inline constexpr const char* train = "train";
inline constexpr const char* generate = "generate";
inline constexpr const char* reference = "reference";
inline constexpr const char* train_critic = "train_critic";
inline constexpr const char* values = "values";
inline constexpr const char* score = "score";
inline constexpr const char* teacher = "teacher";
}  // namespace call_names

enum class GraphKind {
  online,      // GRPO, its variants and PPO: samples, scores and trains
  offline,     // SFT, DPO and reward models: trains on the data set's samples
  evaluation,  // samples and collects rewards
  sampling,    // only samples
  scoring,     // only scores the data set's samples
};

// The settings of an algorithm that decide its graph.
struct GraphSettings {
  GraphKind kind = GraphKind::online;
  bool has_reference = false;
  bool has_critic = false;
  bool has_lora = false;      // the reference is the policy's own base model
  bool has_eval_set = false;  // an offline run scores an evaluation set between steps
  bool has_turns = false;     // samples pause for tools or an environment
  bool kl_in_reward = false;
  bool whitens = false;  // advantages are normalised over the whole batch
  bool streams = true;   // later nodes may start on a group while others are still being sampled
  int64_t max_staleness = 0;  // how many steps the sampler's weights may lag behind the trainer's
  int64_t resample = 0;       // the most extra batches that dynamic sampling may ask for in a step
  std::vector<std::string> reward_models;  // the names of the reward models' calls
  bool has_teacher = false;

  // The size of the run. These fields set the edges' capacities and initial items, and add no node.
  Range steps;          // empty if the run lasts as long as it has batches
  int64_t rows = 1;     // the most prompts in a batch
  int64_t samples = 1;  // samples per prompt

  // The name of the credit that `record_step` emits after `step`, or null after the last step.
  [[nodiscard]] const char* credit_after(int64_t step) const;
  // With stale sampling, whether the sampler's copy is synced after batch number `batch` has been
  // sampled, and before the next one is.
  [[nodiscard]] bool syncs_after_batch(int64_t batch) const;
};

// The facts about a call's placement that add nodes to a graph.
struct CallFacts {
  bool offloads = false;
  bool reads_copy = false;  // the call reads a resharded copy of its source's weights
  bool is_exact = true;     // its kernels are batch-invariant; see `Kernels::is_exact`
};

// The facts of each call, keyed by the call's name. A call that is not listed has the default
// facts.
using PlanFacts = std::map<std::string, CallFacts>;

// The graph's `calls` depend on `settings` alone, so they can be listed before there is a plan.
Graph describe_graph(const GraphSettings& settings, const PlanFacts& facts = {});

}  // namespace rollmesh::schema
