#pragma once

#include <string>
#include <vector>

#include "base/integers.h"

namespace rollmesh::schema {

enum class Activation { silu, gelu_tanh };

// What a decoder computes. Every family is a choice of these values.
struct ModelSpec {
  std::string family;  // config.json's model_type
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t max_positions = 0;
  // One per layer: how many positions a token sees, itself included. 0 is all before it.
  std::vector<int64_t> windows;
  // Radians per position for each pair of a head's values. Empty for learned positions.
  std::vector<float> rope_frequencies;
  Activation activation = Activation::silu;
  bool gated = true;
  bool layer_norm = false;  // centred and with a bias, in place of RMS norm
  double norm_epsilon = 0;
  bool head_norms = false;  // each query and key head is normalised before rope
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool tied = false;
  bool scalar_head = false;  // a number per token in place of logits: a critic's or a reward's

  // Above 0, the model's own weights are LoRA's adapters and any scalar head. The rest are its
  // base's, and frozen.
  int64_t lora_rank = 0;
  double lora_scale = 0;  // alpha / rank
  // With LoRA, the ids whose rows of the embedding and of the head are its own too, in rising
  // order. A tied head has the embedding's, and none in `head_tokens`.
  std::vector<int64_t> embedding_tokens;
  std::vector<int64_t> head_tokens;

  [[nodiscard]] int64_t layers() const { return std::ssize(windows); }
  [[nodiscard]] bool has_rope() const { return !rope_frequencies.empty(); }
  [[nodiscard]] int64_t query_width() const { return heads * head_size; }
  [[nodiscard]] int64_t kv_width() const { return kv_heads * head_size; }
  [[nodiscard]] int64_t qkv_width() const { return query_width() + (2 * kv_width()); }
  [[nodiscard]] int64_t mlp_in_width() const { return gated ? 2 * intermediate : intermediate; }
  [[nodiscard]] int64_t head_width() const { return scalar_head ? 1 : vocabulary; }
};

inline ModelSpec with_scalar_head(ModelSpec model) {
  model.scalar_head = true;
  model.tied = false;
  model.head_tokens.clear();
  return model;
}

inline ModelSpec with_lora(ModelSpec model, int64_t rank, double alpha) {
  model.lora_rank = rank;
  model.lora_scale = alpha / static_cast<double>(rank);
  return model;
}

inline ModelSpec base_of(ModelSpec model) {
  model.lora_rank = 0;
  model.embedding_tokens.clear();
  model.head_tokens.clear();
  return model;
}

}  // namespace rollmesh::schema
