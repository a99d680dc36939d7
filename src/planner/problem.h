#pragma once

#include <algorithm>

#include "planner/hardware.h"
#include "planner/pinned_settings.h"

// What is to be planned.
namespace rollmesh::planner {

struct Workload {
  int64_t rows = 0;
  int64_t samples = 0;
  // The longest, which decide the memory.
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  // The means, which decide the time.
  double mean_prompt_tokens = 0;
  double mean_completion_tokens = 0;
  bool bfloat16 = false;
  int64_t optimizer_moments = 0;  // float32 values per weight
  bool has_pairs = false;         // training cannot cut a group
  bool reads_entropy = false;
  int64_t updates = 1;
  bool streams = true;  // training may begin before the batch is whole
  int64_t max_staleness = 0;

  // A completion's last token is scored but never fed to the model.
  [[nodiscard]] int64_t packed_tokens(int64_t sample_count) const {
    return prompt_tokens + (sample_count * (completion_tokens - 1));
  }
  [[nodiscard]] double value_bytes() const { return bfloat16 ? 2 : 4; }
};

enum class CallKind { generate, score, train };

// A call that uses a model.
struct ModelCall {
  std::string name;
  CallKind kind = CallKind::score;
  schema::ModelSpec model;
  PinnedSettings pins;
  std::string holder;  // the earlier call that trains the weights which it reads, if there is one
  // Above 0, it is no part of a step, and has this share of a step's rows to do for each step.
  double aside = 0;
  // Above 0, the workers' platform computes the model, which has this many weights and cannot be
  // split.
  int64_t foreign_weights = 0;

  // It is done and gone before the others load.
  [[nodiscard]] bool is_early() const { return aside > 0 && holder.empty(); }
};

struct Problem {
  std::vector<ModelCall> calls;
  Workload workload;
  Cluster cluster;
  // Another tp rounds otherwise. So where sums are exact, it is changed only to make a plan fit.
  bool prefers_its_tp = false;

  [[nodiscard]] bool generates() const {
    return std::ranges::count(calls, CallKind::generate, &ModelCall::kind) > 0;
  }
};

}  // namespace rollmesh::planner
