#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_qwen2(const HfConfig& config) {
  const std::vector<int64_t> windows = read_windows(config);
  return llama_style::describe(config, [&](int64_t layer, AttentionSpec& attention, MlpSpec&) {
    attention.window = windows[layer];
    attention.qkv.has_bias = true;
  });
}

}  // namespace

Family qwen2() {
  return {"qwen2", "Qwen2ForCausalLM", "Qwen2ForSequenceClassification", describe_qwen2,
          llama_style::config_keys({"hidden_act", "layer_types", "sliding_window",
                                    "use_sliding_window", "max_window_layers"})};
}

}  // namespace rollmesh::schema::families
