#pragma once

#include "planner/problem.h"
#include "schema/parallel/flat_layout.h"

namespace rollmesh::planner {

// What is slow to work out about a shard, and is the same for any number of replicas.
struct ShardInventory {
  ShardInventory(const schema::ModelSpec& model, const schema::Shard& own, int64_t number);

  schema::Shard shard;
  int64_t stage;
  schema::ModelSpec part;
  std::vector<schema::FlatBuffer> blocks;
  std::vector<schema::FlatBuffer> base_blocks;  // with LoRA
};

// Estimates, on the high side, of the bytes of tensors that a worker holds for one shard.
class MemoryModel {
 public:
  // The layout's token counts are not read.
  MemoryModel(const ShardInventory& inventory, const Workload& workload, const DeviceSpec& device,
              const schema::CallOptions& layout);

  // Held between calls: the weights that passes read, and those with their training state.
  [[nodiscard]] int64_t weights() const { return weights_; }
  [[nodiscard]] int64_t trained() const { return trained_; }
  // The part of those which is LoRA's base, and is never offloaded.
  [[nodiscard]] int64_t base() const { return base_; }
  [[nodiscard]] int64_t whole_base() const { return whole_base_; }  // its part of `weights`
  // What offloading the training state copies. Gradients are zero by then.
  [[nodiscard]] int64_t offloaded() const { return trained_ - base_ - grads_; }

  // The pinned host memory that a GPU offloads the weights to, and those with their training
  // state. Both are 0 unless the layout offloads.
  [[nodiscard]] int64_t pinned_weights() const { return pinned_weights_; }
  [[nodiscard]] int64_t pinned_trained() const { return pinned_trained_; }

  // What a pass of this many tokens holds inside one layer and the head.
  [[nodiscard]] int64_t pass(int64_t tokens) const;

  // A token's activations, from sampling until training has taken them.
  [[nodiscard]] int64_t reused() const { return reused_; }

  // What each call holds on top of that while it runs.
  [[nodiscard]] int64_t generate(const schema::CallOptions& layout) const;
  [[nodiscard]] int64_t score(const schema::CallOptions& layout) const;
  [[nodiscard]] int64_t train(const schema::CallOptions& layout) const;

 private:
  void count_weights(const std::vector<schema::FlatBuffer>& blocks, const Workload& workload,
                     const schema::CallOptions& layout, bool is_base);
  void count_pinned(const std::vector<schema::FlatBuffer>& blocks, const Workload& workload,
                    const schema::CallOptions& layout);

  int64_t layers_ = 0;
  int64_t in_flight_;  // micro-batches whose activations it keeps
  int64_t weights_ = 0;
  int64_t trained_ = 0;
  int64_t base_ = 0;
  int64_t whole_base_ = 0;
  int64_t grads_ = 0;
  int64_t pinned_weights_ = 0;
  int64_t pinned_trained_ = 0;
  int64_t reduction_ = 0;    // the sums of the two buckets that are travelling
  int64_t attention_ = 0;    // scores of one block of queries, on kernels that store them
  int64_t weight_grad_ = 0;  // of the largest matrix, before it is added
  // Each per token:
  int64_t logits_ = 0;
  int64_t stream_ = 0;
  int64_t cache_ = 0;
  int64_t shared_keys_ = 0;  // with their gradients, when a group is cut
  int64_t saved_ = 0;        // by one layer for its backward pass
  int64_t reused_ = 0;
  int64_t temporary_ = 0;  // inside one layer
};

}  // namespace rollmesh::planner
