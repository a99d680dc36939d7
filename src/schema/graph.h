#pragma once

#include <string>
#include <vector>

#include "schema/rollout.h"

// A description of a dataflow graph, which holds no tasks or tensors. The engine runs it and the
// planner simulates it. A credit is an empty item that allows its receiver to go ahead once.
namespace rollmesh::schema {

enum class CallKind { generate, score, train };

// Which of a run's models a call computes.
enum class ModelRole {
  policy,
  reference,  // the starting model: frozen, and without adapters
  critic,
  reward,
  teacher,  // the frozen model that the policy is distilled from
};

// A model call: one use of a model, which a plan places on a mesh of workers.
struct CallSpec {
  std::string name;
  CallKind kind = CallKind::score;
  ModelRole role = ModelRole::policy;
  // The earlier training call whose weights this call reads. Empty if it loads its own weights.
  std::string weight_source;
  // The field of each sample in which a `collect_scores` node stores this call's outputs.
  std::vector<float> Sample::* output = nullptr;
};

// What a node does. Each kind has a task in algorithms/node_tasks.cpp and a simulation in
// planner/schedule.cpp.
enum class NodeKind {
  read_batches,        // emits the batches that the run's callbacks supply
  split_batch,         // emits the groups of a batch whose samples come from the data set
  generate,            // samples a batch, and emits each prompt's group as soon as it is complete
  request_reply,       // hands a sample's turn to its tools or environment
  collect_reply,       // waits for the reply to a turn, and lets the sample continue
  request_rewards,     // hands a group to the reward functions and reward models, without waiting
  collect_rewards,     // waits for a group's rewards
  select_groups,       // dynamic sampling: asks for more batches while too few groups are useful
  score,               // submits a group to a scoring call, without waiting
  collect_scores,      // waits for the outputs of the `score` nodes
  score_with_trainer,  // has the trainer compute the samples' log-probabilities before its update
  assign_advantages,
  whiten_advantages,
  train,         // takes a step's groups, updates the weights, and emits the step's record
  record_step,   // reports a finished step, and emits the credit that starts the next one
  yield_groups,  // hands each group to the caller, in a graph that does not train
  move_weights,  // carries out `GraphNode::moves`, in order
  barrier,       // does nothing but hold groups back until its trigger
  await_permit,  // holds a step's groups back until it has a `train_permit` credit
  pace,          // with stale sampling, starts the next batch or asks for a weight sync first
};

// When a node acts.
enum class Trigger {
  each_item,           // on every item, such as a group, as it arrives
  before_first_group,  // once a step, before it passes the step's first group on
  after_last_group,    // once a step, when it has all the groups, which it holds back until then
  each_credit,         // when each input has a credit; it then emits one on each output
};

// A change to where a call's weights are. It does nothing in a plan that has no need of it.
struct WeightMove {
  enum class Kind {
    offload,         // moves the call's own model from the device to the host
    restore,         // brings the call's own model back to the device
    offload_source,  // offloads the call's weight source, except the weights that the call reads
    sync,            // reshards the source's current weights into the call's copy, and waits
    release,         // frees the call's copy
  };

  Kind kind;
  std::string call;
};

struct GraphNode {
  std::string name;  // as traces and error messages show it
  NodeKind kind;
  Trigger trigger = Trigger::each_item;
  std::vector<std::string> calls;  // the model calls that do the node's work
  std::vector<WeightMove> moves;

  // A node that blocks on workers needs a thread of its own.
  [[nodiscard]] bool waits_for_workers() const {
    return kind == NodeKind::move_weights || (!calls.empty() && kind != NodeKind::request_rewards);
  }
};

// A queue that carries the items which node `from` emits under the name `item` to node `to`. A node
// with several input edges of one item name takes from whichever of them has an item.
struct Edge {
  std::string from;
  std::string to;
  std::string item;
  int64_t credits = 2;  // the capacity: how many items may wait on the edge
  // How many empty items wait on the edge at the start. A cycle needs one in order to begin.
  int64_t initial_items = 0;
  // Whether an item that is on the edge when the run fails is still delivered.
  bool outlives_failure = false;
  // Whether an item leaves only once the edge is full or `from` has ended. The two nodes then
  // alternate strictly, `credits` items apart, whatever the timing. They must be on one worker.
  bool waits_until_full = false;
};

struct Graph {
  // A call that no node uses runs before or between steps, as evaluation does.
  std::vector<CallSpec> calls;
  // If several nodes that share a thread are ready, the earliest in this list runs first.
  std::vector<GraphNode> nodes;
  std::vector<Edge> edges;
};

}  // namespace rollmesh::schema
