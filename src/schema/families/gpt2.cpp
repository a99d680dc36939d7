#include "base/error.h"
#include "schema/model/family.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_gpt2(const HfConfig& config) {
  config.require_flag("scale_attn_weights", true);
  config.require_flag("scale_attn_by_inverse_layer_idx", false);
  config.require_flag("add_cross_attention", false);
  const int64_t hidden = config.size("n_embd");
  const int64_t heads = config.size("n_head");
  if (hidden % heads != 0) config.refuse("n_head", "divisors of n_embd");
  const int64_t intermediate = config.size_or("n_inner", 4 * hidden);
  const int64_t max_positions = config.size("n_positions");
  const double epsilon = config.number("layer_norm_epsilon");
  const ActivationFunction activation = read_activation(config, "activation_function");
  const auto norm = [&](const std::string& module) {
    return NormSpec{module, hidden, epsilon, /*is_layer_norm=*/true};
  };
  const auto conv1d = [](const std::string& module) {
    return StoredLinear{.modules = {module}, .has_bias = true, .transposed = true};
  };

  Architecture model = {.hidden = hidden,
                        .max_positions = max_positions,
                        .embedding = "transformer.wte",
                        .position_embedding = "transformer.wpe",
                        .final_norm = norm("transformer.ln_f"),
                        .base_model_prefix = "transformer.",
                        .ignored_tensors = {".attn.bias", ".attn.masked_bias"}};
  for (int64_t layer = 0; layer < read_layer_count(config, "n_layer"); ++layer) {
    const std::string prefix = concat("transformer.h.", layer, ".");
    const AttentionSpec attention = {.hidden = hidden,
                                     .heads = heads,
                                     .kv_heads = heads,
                                     .head_size = hidden / heads,
                                     .qkv = conv1d(prefix + "attn.c_attn"),
                                     .output = conv1d(prefix + "attn.c_proj")};
    const MlpSpec mlp = {.hidden = hidden,
                         .intermediate = intermediate,
                         .up = conv1d(prefix + "mlp.c_fc"),
                         .down = conv1d(prefix + "mlp.c_proj"),
                         .activation = activation,
                         .is_gated = false};
    model.layers.push_back({{{norm(prefix + "ln_1"), attention}, {norm(prefix + "ln_2"), mlp}}});
  }
  return model;
}

}  // namespace

Family gpt2() {
  return {"gpt2",
          "GPT2LMHeadModel",
          "GPT2ForSequenceClassification",
          describe_gpt2,
          {"n_embd", "hidden_size", "n_layer", "num_hidden_layers", "n_head", "num_attention_heads",
           "n_positions", "max_position_embeddings", "n_inner", "activation_function",
           "layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx",
           "add_cross_attention"}};
}

}  // namespace rollmesh::schema::families
