#pragma once

#include <vector>

#include "schema/model/modules.h"

// The types with which a block describes its memory and its arithmetic.
namespace rollmesh::schema {

// What a block keeps for later tokens to read: `tensors` tensors of shape [heads, slots, head size]
// in the KV cache. A slot holds one token, in the weights' dtype. If the state `is_per_sequence`,
// a slot instead holds all that a recurrent block remembers of one sequence, in float32.
struct StateSpec {
  SplitDim heads;
  int64_t tensors = 1;
  bool is_per_sequence = false;
};

// A tensor with a row per token that a block's forward pass leaves behind.
struct ActivationSpec {
  int64_t width = 0;
  // Whether the backward pass reads the tensor, so that training must keep it until then.
  bool is_saved = true;
  // Whether the activation cache stores the tensor. If not, `Block::restore` must rebuild it.
  bool is_cached = true;
  // Whether the tensor stays float32 on kernels that round activations to bfloat16.
  bool is_float32 = false;
  // Whether routed experts compute the tensor. It then has one part for each of a token's experts.
  bool is_routed = false;

  bool operator==(const ActivationSpec&) const = default;
};

// The memory and arithmetic of one block on one tensor-parallel rank, from which the planner
// predicts the block's activation memory and time. A width is a number of values per token.
struct BlockFootprint {
  std::vector<ActivationSpec> activations;
  int64_t pointwise_width = 0;  // values touched by norms, RoPE and activation functions
  // Half of the values that the block's temporaries hold at their peak, which is in the backward
  // pass.
  int64_t temporary_width = 0;
  // An attention block's number of query heads, their total width, and its sliding window.
  int64_t attention_heads = 0;
  int64_t attention_width = 0;
  int64_t window = 0;
  int64_t shared_state_width = 0;  // the values per token that it reads of another block's state
  int64_t recurrence_width = 0;    // the values of a per-sequence state that each token updates
  // `BlockSpec::footprint` adds the block's linear layers to `matmuls`, and derives `state_width`
  // from its state.
  std::vector<MatmulShape> matmuls = {};
  int64_t state_width = 0;
  int64_t sequence_state_width = 0;  // in place of `state_width`, the values per sequence
  // The number of routed experts, how many of them compute each token, and the matmuls of one.
  int64_t experts = 0;
  int64_t active_experts = 0;
  std::vector<MatmulShape> expert_matmuls = {};

  // The number of weights in the block's matmuls.
  [[nodiscard]] int64_t weights() const { return weights_with(experts); }
  // The number of weights that one token is multiplied by. A forward pass takes two FLOPs for each.
  [[nodiscard]] int64_t active_weights() const { return weights_with(active_experts); }
  // The number of weights outside the routed experts, plus those of `expert_count` experts.
  [[nodiscard]] int64_t weights_with(int64_t expert_count) const {
    int64_t total = 0;
    for (const MatmulShape& matmul : matmuls) total += matmul.weights();
    for (const MatmulShape& matmul : expert_matmuls) total += expert_count * matmul.weights();
    return total;
  }
  bool operator==(const BlockFootprint&) const = default;
};

}  // namespace rollmesh::schema
