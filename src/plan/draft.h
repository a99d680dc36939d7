#pragma once

#include "plan/space.h"

namespace rollmesh::plan {

// A call of a draft.
struct Placed {
  const Call* call;
  Frame frame;
  int narrowing = 1;
  int holder = -1;
  bool shares = false;  // it reads its holder's own weights, and no copy
  spec::Layout layout;
  std::vector<Memory> memories;  // one for each of its split's stages
  // On its fullest worker while it runs, with what other calls hold there:
  int64_t resident_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t pinned_bytes = 0;  // of host memory, that all calls offload to

  [[nodiscard]] const Mesh& mesh() const { return *frame.mesh; }
  [[nodiscard]] const Device& device() const { return frame.mesh->device; }
  [[nodiscard]] int64_t most(int64_t (Memory::*bytes)() const) const;
  // The shares of the usable memory that it needs.
  [[nodiscard]] double device_load() const;
  [[nodiscard]] double host_load() const;
};

// A plan that is being considered. It has the largest KV cache and micro-batches that fit beside
// what the other calls hold, and that are worth having.
class Draft {
 public:
  // Throws InputError for a pinned token count that is too low.
  Draft(const Space& space, const Choices& choices);

  [[nodiscard]] const std::vector<Placed>& calls() const { return calls_; }
  [[nodiscard]] const Workload& workload() const { return workload_; }
  // The largest share of a worker's usable memory that it needs, on the device or on its host.
  // Above 1, it does not fit.
  [[nodiscard]] double load() const;
  [[nodiscard]] spec::Plan plan() const;

 private:
  [[nodiscard]] bool can_share(const Placed& reader) const;
  void fit_reuse(const Placed& sampler);
  [[nodiscard]] bool is_present(const Placed& placed, const Placed& running) const;
  [[nodiscard]] int64_t held(const Placed& placed, const Placed& running) const;
  // On the worker of `mesh` where that is most, the sum of `bytes` over the calls that it runs.
  template <class Bytes>
  [[nodiscard]] int64_t sum_on_fullest(const Mesh& mesh, const Bytes& bytes) const;

  const Workload& workload_;
  std::vector<Placed> calls_;
};

// The rest is left for fragmentation, the tokenizer and reward functions.
inline constexpr double usable_share = 0.9;

}  // namespace rollmesh::plan
