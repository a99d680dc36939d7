#pragma once

#include "planner/problem.h"
#include "schema/parallel/flat_layout.h"

namespace rollmesh::planner {

// The sizes of one shard that decide its memory, added up from its weights' and blocks' specs. They
// are slow to work out, and the same for any number of replicas. A width is in values per token.
struct ShardInventory {
  ShardInventory(const schema::ModelSpec& spec, const schema::Shard& shard, int64_t stage);

  int64_t stage;
  int64_t layers;
  int64_t hidden;
  int64_t head_outputs;  // 0 unless the shard has the head
  std::vector<schema::FlatBuffer> buffers;
  std::vector<schema::FlatBuffer> base_buffers;  // with LoRA
  // Summed over all blocks:
  int64_t state_width = 0;
  int64_t saved_width = 0;  // the state included
  int64_t cached_width = 0;
  // The largest of any layer or block:
  int64_t layer_saved_width = 0;
  int64_t temporary_width = 0;
  int64_t attention_heads = 0;
  int64_t matmul_weights = 0;
};

// Estimates, on the high side, the bytes of the tensors that a worker holds for one shard.
class MemoryModel {
 public:
  // The token counts of `options` are not read.
  MemoryModel(const ShardInventory& inventory, const Workload& workload, const DeviceSpec& device,
              const schema::MeshShape& shape, const schema::CallOptions& options);

  // What stays between calls: the weights alone, and the weights with their training state.
  [[nodiscard]] int64_t weights() const { return weights_; }
  [[nodiscard]] int64_t trained() const { return trained_; }
  // LoRA's base, which is never offloaded: its part of `trained`, and its part of `weights`.
  [[nodiscard]] int64_t base() const { return base_; }
  [[nodiscard]] int64_t whole_base() const { return whole_base_; }
  // What offloading the training state copies. The gradients are zero then, and are not copied.
  [[nodiscard]] int64_t offloaded() const { return trained_ - base_ - grads_; }

  // The pinned host memory that a GPU offloads to: for the weights alone, and for the weights with
  // their training state. Both are 0 unless the call offloads.
  [[nodiscard]] int64_t pinned_weights() const { return pinned_weights_; }
  [[nodiscard]] int64_t pinned_trained() const { return pinned_trained_; }

  // What a pass of this many tokens holds inside one layer and the head.
  [[nodiscard]] int64_t pass(int64_t tokens) const;
  // The activation cache's bytes for each token.
  [[nodiscard]] int64_t reused() const { return reused_; }

  // What each kind of call holds while it runs, besides its weights and training state.
  [[nodiscard]] int64_t generate(const schema::CallOptions& options) const;
  [[nodiscard]] int64_t score(const schema::CallOptions& options) const;
  [[nodiscard]] int64_t train(const schema::CallOptions& options) const;

 private:
  void count_weights(const std::vector<schema::FlatBuffer>& buffers, const Workload& workload,
                     int64_t dp, const schema::CallOptions& options, bool is_base);
  void count_pinned(const std::vector<schema::FlatBuffer>& buffers, const Workload& workload,
                    int64_t dp, const schema::CallOptions& options);

  int64_t in_flight_;  // micro-batches whose activations the stage keeps at once
  int64_t weights_ = 0;
  int64_t trained_ = 0;
  int64_t base_ = 0;
  int64_t whole_base_ = 0;
  int64_t grads_ = 0;
  int64_t pinned_weights_ = 0;
  int64_t pinned_trained_ = 0;
  int64_t reduction_ = 0;  // the results of the two reduce-scatters that may be in flight
  int64_t attention_ = 0;  // the scores of one block of queries, on kernels that store them
  int64_t weight_grad_ =
      0;  // the largest matrix's gradient, on kernels that make it and then add it
  // Bytes per token:
  int64_t logits_ = 0;
  int64_t kv_cache_ = 0;
  int64_t prompt_cache_ = 0;  // keys and values with their gradients, when a group is cut
  int64_t saved_ = 0;         // by all layers for the backward pass
  int64_t layer_inputs_ = 0;  // saved in place of that under recomputation
  int64_t reused_ = 0;
  int64_t in_layer_ = 0;  // while one layer runs
};

}  // namespace rollmesh::planner
