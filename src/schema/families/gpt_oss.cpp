#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

ExpertsSpec gpt_oss_experts(const HfConfig& config, int64_t layer) {
  ExpertsSpec experts =
      llama_style::experts(config, layer, "num_local_experts", "intermediate_size");
  experts.router.module = llama_style::layer_prefix(layer) + "mlp.router";
  experts.original_up = experts.original_down = {};
  experts.router.has_bias = experts.has_bias = experts.transposed = true;
  const double alpha = config.number_or("swiglu_alpha", 1.702);
  const double limit = config.number_or("swiglu_limit", 7);
  if (!(limit > 0)) config.refuse("swiglu_limit", "numbers above 0");
  experts.clamped = {alpha, limit};
  return experts;
}

Architecture describe_gpt_oss(const HfConfig& config) {
  const std::vector<int64_t> windows = read_windows(config);
  Architecture model =
      llama_style::describe(config, [&](int64_t layer, AttentionSpec& attention, MlpSpec&) {
        attention.window = windows[layer];
        attention.qkv.has_bias = attention.output.has_bias = config.flag_or("attention_bias", true);
        attention.sinks = llama_style::layer_prefix(layer) + "self_attn.sinks";
      });
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer)
    model.layers[layer].blocks.back().kind = gpt_oss_experts(config, layer);
  return model;
}

}  // namespace

Family gpt_oss() {
  return {"gpt_oss", "GptOssForCausalLM", "GptOssForSequenceClassification", describe_gpt_oss,
          llama_style::config_keys({"hidden_act", "attention_bias", "layer_types", "sliding_window",
                                    "num_local_experts", "num_experts", "num_experts_per_tok",
                                    "swiglu_alpha", "swiglu_limit"})};
}

}  // namespace rollmesh::schema::families
