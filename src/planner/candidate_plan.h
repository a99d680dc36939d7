#pragma once

#include "planner/search_space.h"

namespace rollmesh::planner {

// A call of a draft.
struct PlacedCall {
  const ModelCall* call;
  CallLayout layout;
  int narrowing = 1;
  int holder = -1;
  bool shares = false;  // it reads its holder's own weights, and no copy
  schema::MeshShape shape;
  schema::CallOptions options;
  std::vector<MemoryModel> memories;  // one for each of its split's stages
  // On its fullest worker while it runs, with what other calls hold there:
  int64_t resident_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t pinned_bytes = 0;  // of host memory, that all calls offload to

  [[nodiscard]] const WorkerSet& mesh() const { return *layout.mesh; }
  [[nodiscard]] schema::Placement placement() const { return {{mesh().workers, shape}, options}; }
  [[nodiscard]] const DeviceSpec& device() const { return layout.mesh->device; }
  [[nodiscard]] int64_t most(int64_t (MemoryModel::*bytes)() const) const;
  // The shares of the usable memory that it needs.
  [[nodiscard]] double device_load() const;
  [[nodiscard]] double host_load() const;
};

// A plan that is being considered. It has the largest KV cache and micro-batches that fit beside
// what the other calls hold, and that are worth having.
class CandidatePlan {
 public:
  // Throws InputError for a pinned token count that is too low.
  CandidatePlan(const SearchSpace& space, const Choices& choices);

  [[nodiscard]] const std::vector<PlacedCall>& calls() const { return calls_; }
  [[nodiscard]] const Workload& workload() const { return workload_; }
  // The largest share of a worker's usable memory that it needs, on the device or on its host.
  // Above 1, it does not fit.
  [[nodiscard]] double load() const;
  [[nodiscard]] schema::Plan plan() const;

 private:
  [[nodiscard]] bool can_share(const PlacedCall& reader) const;
  void fit_reuse(const PlacedCall& sampler);
  [[nodiscard]] bool is_present(const PlacedCall& placed, const PlacedCall& running) const;
  [[nodiscard]] int64_t held(const PlacedCall& placed, const PlacedCall& running) const;
  // On the worker of `mesh` where that is most, the sum of `bytes` over the calls that it runs.
  template <class Bytes>
  [[nodiscard]] int64_t sum_on_fullest(const WorkerSet& mesh, const Bytes& bytes) const;

  const Workload& workload_;
  std::vector<PlacedCall> calls_;
};

// The rest is left for fragmentation, the tokenizer and reward functions.
inline constexpr double usable_share = 0.9;

}  // namespace rollmesh::planner
