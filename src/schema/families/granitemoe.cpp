#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_granitemoe(const HfConfig& config) {
  Architecture model =
      llama_style::describe(config, [&](int64_t, AttentionSpec& attention, MlpSpec&) {
        attention.qkv.has_bias = attention.output.has_bias =
            config.flag_or("attention_bias", false);
      });
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    const std::string prefix = llama_style::layer_prefix(layer) + "block_sparse_moe.";
    ExpertsSpec experts =
        llama_style::experts(config, layer, "num_local_experts", "intermediate_size");
    experts.activation = read_activation(config, "hidden_act");
    experts.router = {.module = prefix + "router", .original_module = prefix + "router.layer"};
    experts.module = prefix + "experts";
    experts.original_up = {prefix + "input_linear.weight"};
    experts.original_down = {prefix + "output_linear.weight"};
    model.layers[layer].blocks.back().kind = experts;
  }
  llama_style::apply_multipliers(config, model);
  return model;
}

}  // namespace

Family granitemoe() {
  return {"granitemoe", "GraniteMoeForCausalLM", /*classifier_class=*/"", describe_granitemoe,
          llama_style::config_keys(llama_style::multiplier_keys(
              {"hidden_act", "attention_bias", "num_local_experts", "num_experts_per_tok"}))};
}

}  // namespace rollmesh::schema::families
