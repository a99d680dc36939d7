#pragma once

#include "planner/placed_call.h"

namespace rollmesh::planner {

// Places call `index` as if no other call took any memory. Its micro-batch, its KV cache and its
// activation cache are each at least as large as in any plan with this layout and strategy, or with
// a larger `micro_batch_divisor`. They need not fit together.
PlacedCall place_alone(const SearchSpace& space, int index, const CallLayout& layout,
                       const MemoryStrategy& strategy);

// One point of the search space, with its memory worked out. Each call gets the largest KV cache
// and micro-batch that are useful and that fit beside what the other calls keep in memory.
class CandidatePlan {
 public:
  // Throws InputError if the user's `cache_tokens` is too low, or `micro_batch_tokens` for a model
  // whose sequences cannot be cut.
  CandidatePlan(const SearchSpace& space, const Choices& choices);

  [[nodiscard]] const std::vector<PlacedCall>& calls() const { return calls_; }
  [[nodiscard]] const Workload& workload() const { return workload_; }
  // The largest fraction of any worker's usable device or host memory that the plan needs. Above 1,
  // the plan does not fit.
  [[nodiscard]] double memory_load() const;
  [[nodiscard]] schema::Plan plan() const;

 private:
  // Whether `reader` can use the trainer's weights in place, without a resharded copy.
  [[nodiscard]] bool can_share(const PlacedCall& reader) const;
  void fit_activation_cache(const PlacedCall& sampler);
  [[nodiscard]] int64_t count_mask_bytes(const PlacedCall& running) const;
  // Whether the weights of `placed` are on the device while `running` runs.
  [[nodiscard]] bool is_resident(const PlacedCall& placed, const PlacedCall& running) const;
  // The bytes that `placed` keeps on its fullest worker while `running` runs.
  [[nodiscard]] int64_t held_bytes(const PlacedCall& placed, const PlacedCall& running) const;
  // Sums `bytes(call)` over the calls on each worker of `mesh`, and returns the largest sum.
  template <class Bytes>
  [[nodiscard]] int64_t max_sum_per_worker(const WorkerSet& mesh, const Bytes& bytes) const;

  const Workload& workload_;
  std::vector<PlacedCall> calls_;
};

}  // namespace rollmesh::planner
