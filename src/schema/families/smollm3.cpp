#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_smollm3(const HfConfig& config) {
  const std::vector<int64_t> windows = read_windows(config);
  // Without this flag, transformers' attention back ends disagree on whether a window applies.
  if (std::ranges::max(windows) > 0 && !config.flag_or("use_sliding_window", false))
    config.refuse("layer_types", "sliding_attention only with use_sliding_window");
  // Despite the key's name, 1 means that the layer has RoPE.
  const std::vector<double> has_rope = config.numbers("no_rope_layers");
  if (has_rope.size() < windows.size()) config.refuse("no_rope_layers", "one entry per layer");
  return llama_style::describe(config, [&](int64_t layer, AttentionSpec& attention, MlpSpec& mlp) {
    attention.window = windows[layer];
    if (has_rope[layer] == 0) attention.rope.reset();
    attention.qkv.has_bias = attention.output.has_bias = config.flag_or("attention_bias", false);
    mlp.up.has_bias = mlp.down.has_bias = config.flag_or("mlp_bias", false);
  });
}

}  // namespace

Family smollm3() {
  return {"smollm3", "SmolLM3ForCausalLM", "SmolLM3ForSequenceClassification", describe_smollm3,
          llama_style::config_keys({"hidden_act", "attention_bias", "mlp_bias", "layer_types",
                                    "sliding_window", "use_sliding_window", "no_rope_layers",
                                    "no_rope_layer_interval"})};
}

}  // namespace rollmesh::schema::families
