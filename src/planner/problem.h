#pragma once

#include <algorithm>

#include "planner/hardware.h"
#include "planner/pinned_settings.h"
#include "schema/algorithm_graph.h"

// The planner's input: the model calls of a job, the work of one step, and the cluster.
namespace rollmesh::planner {

using schema::CallKind;

// The head of a quantised model is int8, even if its layers are narrower.
inline Quantization head_format(const schema::ModelSpec& model) {
  return std::min(model.quantization, Quantization::int8);
}

// The work of one step.
struct Workload {
  int64_t rows = 0;     // prompts in a batch
  int64_t samples = 0;  // samples per prompt
  // The longest prompt and completion, which decide how much memory is needed.
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  // The mean lengths, which decide how long a step takes.
  double mean_prompt_tokens = 0;
  double mean_completion_tokens = 0;
  bool bfloat16 = false;
  int64_t optimizer_moments = 0;  // how many float32 values the optimiser keeps for each weight
  bool has_pairs = false;         // both samples of a pair must be in one micro-batch
  bool reads_entropy = false;     // the loss needs each token's entropy
  int64_t updates = 1;            // optimiser updates in each pass over a step's batch
  schema::GraphSettings algorithm;
  bool has_sampling_masks = false;  // the samples are drawn with top-k or top-p
  bool has_balancing_loss = false;  // the loss has the experts' balancing term
  int64_t iterations = 1;           // passes over a step's batch
  // In distillation, the teacher's hidden size. The first call then holds and runs the teacher's
  // head.
  int64_t teacher_hidden = 0;
  // The standard deviation of the completions' lengths, if it has been measured.
  std::optional<double> completion_stddev = std::nullopt;
  Quantization teacher_head_format = Quantization::none;  // `Problem::workload_of` fills this in

  // The tokens fed for the longest prompt, packed with `sample_count` of the longest completions.
  // A completion's last token is scored but never fed to the model.
  [[nodiscard]] int64_t packed_tokens(int64_t sample_count) const {
    return prompt_tokens + (sample_count * (completion_tokens - 1));
  }
  // The fewest tokens that hold any sequence whole, or for training any pair.
  [[nodiscard]] int64_t longest_input(CallKind kind) const {
    return packed_tokens(has_pairs && kind == CallKind::train ? 2 : 1);
  }
  [[nodiscard]] double value_bytes() const { return bfloat16 ? 2 : 4; }
};

// A `schema::CallSpec` of the algorithm's graph, with its model and the user's placement settings.
struct ModelCall {
  std::string name;
  CallKind kind = CallKind::score;
  schema::ModelSpec model;
  PinnedSettings pins;
  // The earlier training call whose weights this call reads. Empty if it loads its own weights.
  std::string weight_source;
  // Above 0 for a call that runs before or between steps, such as evaluation. The value is its work
  // per step, as a fraction of a batch.
  double off_step_share = 0;
  // Above 0 for a sequence classifier that runs outside the engine, of which `model` says nothing.
  // It cannot be split. The value is its number of parameters.
  int64_t classifier_params = 0;

  // Whether the call finishes and is unloaded before the other calls load, as DPO's reference is.
  [[nodiscard]] bool runs_before_training() const {
    return off_step_share > 0 && weight_source.empty();
  }
};

struct Problem {
  std::vector<ModelCall> calls;  // one for each of the graph's calls
  Workload workload;
  Cluster cluster;
  // Whether the search keeps the default plan's tp unless no plan with that tp fits. Another tp
  // rounds differently, so it can change the sampled tokens.
  bool prefers_default_tp = false;
  bool has_memory_cap = false;  // whether the user's `memory_gib` limits the devices' free bytes
  // Gives the graph that the planner simulates for a candidate plan.
  decltype(&schema::describe_graph) describe_graph = schema::describe_graph;

  // The workload as it applies to one of `calls`.
  [[nodiscard]] Workload workload_of(const ModelCall& call) const {
    Workload own = workload;
    if (&call != &calls.front()) own.teacher_hidden = 0;
    for (const ModelCall& other : calls) {
      if (own.teacher_hidden > 0 && other.name == schema::call_names::teacher)
        own.teacher_head_format = head_format(other.model);
    }
    return own;
  }
  [[nodiscard]] bool generates() const {
    return std::ranges::count(calls, CallKind::generate, &ModelCall::kind) > 0;
  }
};

}  // namespace rollmesh::planner
