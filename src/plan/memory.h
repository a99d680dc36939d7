#pragma once

#include "spec/partition.h"

namespace rollmesh::plan {

// The largest step that a run will take.
struct Workload {
  int64_t rows = 0;
  int64_t samples = 0;
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  bool bfloat16 = false;
  int64_t optimizer_moments = 0;  // float32 values per weight
  bool has_pairs = false;         // training cannot cut a group
  bool reads_entropy = false;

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

// Estimates, on the high side, of the bytes of tensors that a worker holds for one shard.
class Memory {
 public:
  // For the worker at `index` along tp of that stage. The layout's token counts are not read.
  Memory(const spec::Model& model, const Workload& workload, const Device& device,
         const spec::Layout& layout, int64_t stage, int64_t index);

  // Held between calls: the weights that passes read, and those with their training state.
  [[nodiscard]] int64_t weights() const { return weights_; }
  [[nodiscard]] int64_t trained() const { return trained_; }
  // The part of those which is LoRA's base, and is never offloaded.
  [[nodiscard]] int64_t base() const { return base_; }

  // What a pass of this many tokens holds inside one layer and the head.
  [[nodiscard]] int64_t pass(int64_t tokens) const;

  // What each call holds on top of that while it runs.
  [[nodiscard]] int64_t generate(const spec::Layout& layout) const;
  [[nodiscard]] int64_t score(const spec::Layout& layout) const;
  [[nodiscard]] int64_t train(const spec::Layout& layout) const;

 private:
  void count_weights(const spec::Partition& partition, const Workload& workload,
                     const spec::Layout& layout, bool is_base);

  int64_t layers_ = 0;
  int64_t in_flight_;  // micro-batches whose activations it keeps
  int64_t weights_ = 0;
  int64_t trained_ = 0;
  int64_t base_ = 0;
  int64_t reduction_ = 0;    // copies of the gradients that are travelling
  int64_t attention_ = 0;    // scores of one block of queries, on kernels that store them
  int64_t weight_grad_ = 0;  // of the largest matrix, before it is added
  // Each per token:
  int64_t logits_ = 0;
  int64_t stream_ = 0;
  int64_t cache_ = 0;
  int64_t shared_keys_ = 0;  // with their gradients, when a group is cut
  int64_t saved_ = 0;        // by one layer for its backward pass
  int64_t temporary_ = 0;    // inside one layer
};

}  // namespace rollmesh::plan
