#pragma once

#include "spec/model.h"
#include "spec/plan.h"

namespace rollmesh::plan {

// The largest step that a run will take.
struct Workload {
  int64_t rows = 0;
  int64_t samples = 0;
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  bool bfloat16 = false;
  bool trains = false;
  bool has_reference = false;
  int64_t optimizer_moments = 0;  // float32 values per weight

  // A completion's last token is scored but never fed to the model.
  [[nodiscard]] int64_t packed_tokens(int64_t sample_count) const {
    return prompt_tokens + (sample_count * (completion_tokens - 1));
  }
};

// A device and its kernels.
struct Device {
  int64_t free_bytes = 0;
  int64_t efficient_tokens = 0;  // a larger micro-batch is no faster
  bool is_fused = false;         // operations hold little but their inputs and outputs
};

// Estimates, on the high side, of the bytes of tensors that a worker holds.
class Memory {
 public:
  // For one of the policy's `replicas`.
  Memory(const spec::Model& model, const Workload& workload, const Device& device,
         int64_t replicas);

  // Held from start to end: the policy with its gradients and optimiser state, and the reference.
  [[nodiscard]] int64_t policy(bool shard_gradients) const;
  [[nodiscard]] int64_t reference() const { return values_; }

  // What a pass of this many tokens holds inside one layer and the head.
  [[nodiscard]] int64_t pass(int64_t tokens) const;

  // What each call holds on top of that while it runs.
  [[nodiscard]] int64_t generate(const spec::Layout& layout) const;
  [[nodiscard]] int64_t score(const spec::Layout& layout) const;
  [[nodiscard]] int64_t train(const spec::Layout& layout) const;

 private:
  int64_t layers_;
  int64_t values_;
  int64_t training_state_;
  int64_t shardable_;    // what sharding the gradients saves of that
  int64_t reduction_;    // copies of the gradients that are travelling
  int64_t attention_;    // scores of one block of queries, on kernels that store them
  int64_t weight_grad_;  // of the largest matrix, before it is added
  // Each per token:
  int64_t logits_;
  int64_t stream_;
  int64_t cache_;
  int64_t shared_keys_;  // with their gradients, when a group is cut
  int64_t saved_;        // by one layer for its backward pass
  int64_t temporary_;    // inside one layer
};

}  // namespace rollmesh::plan
