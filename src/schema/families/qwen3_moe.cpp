#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_qwen3_moe(const HfConfig& config) {
  Architecture model =
      llama_style::describe(config, [&](int64_t layer, AttentionSpec& attention, MlpSpec&) {
        if (config.flag_or("use_sliding_window", false))
          attention.window = config.size_or("sliding_window", 0);
        attention.qkv.has_bias = attention.output.has_bias =
            config.flag_or("attention_bias", false);
        llama_style::add_head_norms(config, layer, attention);
      });
  // The makers' files have the first key, and transformers writes the second.
  const char* count_key = config.has("num_experts") ? "num_experts" : "num_local_experts";
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    if (!llama_style::has_experts(config, layer)) continue;
    ExpertsSpec experts = llama_style::experts(config, layer, count_key, "moe_intermediate_size");
    experts.activation = read_activation(config, "hidden_act");
    experts.router.renormalizes = config.flag_or("norm_topk_prob", false);
    model.layers[layer].blocks.back().kind = experts;
  }
  return model;
}

}  // namespace

Family qwen3_moe() {
  return {"qwen3_moe", "Qwen3MoeForCausalLM", "Qwen3MoeForSequenceClassification",
          describe_qwen3_moe,
          llama_style::config_keys({"hidden_act", "attention_bias", "sliding_window",
                                    "use_sliding_window", "num_experts", "num_local_experts",
                                    "num_experts_per_tok", "moe_intermediate_size",
                                    "norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"})};
}

}  // namespace rollmesh::schema::families
