#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_mixtral(const HfConfig& config) {
  Architecture model =
      llama_style::describe(config, [&](int64_t, AttentionSpec& attention, MlpSpec&) {
        attention.window = config.size_or("sliding_window", 0);
      });
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    const std::string original = llama_style::layer_prefix(layer) + "block_sparse_moe.";
    ExpertsSpec experts =
        llama_style::experts(config, layer, "num_local_experts", "intermediate_size");
    experts.activation = read_activation(config, "hidden_act");
    experts.router.original_module = original + "gate";
    experts.original_up = {original + "experts.*.w1.weight", original + "experts.*.w3.weight"};
    experts.original_down = {original + "experts.*.w2.weight"};
    model.layers[layer].blocks.back().kind = experts;
  }
  return model;
}

}  // namespace

Family mixtral() {
  return {"mixtral", "MixtralForCausalLM", "MixtralForSequenceClassification", describe_mixtral,
          llama_style::config_keys({"hidden_act", "sliding_window", "num_experts",
                                    "num_local_experts", "num_experts_per_tok"})};
}

}  // namespace rollmesh::schema::families
