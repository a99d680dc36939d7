#include "schema/model/qwen_hybrid.h"

#include "base/error.h"

namespace rollmesh::schema::qwen_hybrid {
namespace {

// These two limits are the kernels'. A GPU keeps a head's whole column of the state in registers.
constexpr int64_t max_taps = 8;
constexpr int64_t max_head_size = 256;

// Every norm but the delta net's own stores its gain as the difference from 1.
NormSpec offset_norm(const HfConfig& config, std::string module, int64_t width) {
  NormSpec norm = llama_style::rms_norm(config, std::move(module), width);
  norm.weight_offset = 1;
  return norm;
}

AttentionSpec gated_attention(const HfConfig& config, int64_t layer, Architecture& model) {
  const std::string prefix = llama_style::layer_prefix(layer) + "self_attn.";
  AttentionSpec spec = llama_style::attention(config, layer);
  spec.has_output_gate = true;
  spec.qkv.has_bias = spec.output.has_bias = config.flag_or("attention_bias", false);
  spec.query_norm = offset_norm(config, prefix + "q_norm", spec.head_size);
  spec.key_norm = offset_norm(config, prefix + "k_norm", spec.head_size);
  spec.rope = model.add_rope(read_partial_rope(config, "rope_parameters", spec.head_size));
  return spec;
}

DeltaNetSpec delta_net(const HfConfig& config, int64_t layer, Projections projections) {
  const auto name = [&](const char* module) {
    return concat(llama_style::layer_prefix(layer), "linear_attn.", module);
  };
  const auto size_up_to = [&](const char* key, int64_t most) {
    if (config.size(key) > most) config.refuse(key, concat("at most ", most));
    return config.size(key);
  };
  // The convolution has the activation function of the MLP.
  if (read_activation(config, "hidden_act") != ActivationFunction::silu)
    config.refuse("hidden_act", "silu");
  DeltaNetSpec spec;
  spec.hidden = config.size("hidden_size");
  spec.key_heads = config.size("linear_num_key_heads");
  spec.value_heads = config.size("linear_num_value_heads");
  if (spec.value_heads % spec.key_heads != 0)
    config.refuse("linear_num_key_heads", "divisors of linear_num_value_heads");
  spec.key_size = size_up_to("linear_key_head_dim", max_head_size);
  spec.value_size = size_up_to("linear_value_head_dim", max_head_size);
  spec.taps = size_up_to("linear_conv_kernel_dim", max_taps);
  if (spec.taps < 2) config.refuse("linear_conv_kernel_dim", "at least 2");
  spec.is_grouped = projections == Projections::grouped;
  if (spec.is_grouped) {
    spec.projection.modules = {name("in_proj_qkvz")};
    spec.gates.modules = {name("in_proj_ba")};
  } else {
    const std::string qkv = name("in_proj_qkv");
    spec.projection.modules = {qkv, qkv, qkv, name("in_proj_z")};
    spec.gates.modules = {name("in_proj_b"), name("in_proj_a")};
  }
  spec.convolution = name("conv1d");
  spec.log_rate = name("A_log");
  spec.decay_bias = name("dt_bias");
  spec.norm = llama_style::rms_norm(config, name("norm"), spec.value_size);
  spec.output.modules = {name("out_proj")};
  return spec;
}

}  // namespace

std::vector<std::string> config_keys(std::vector<std::string> own) {
  own.insert(own.begin(), {"hidden_act", "attention_bias", "layer_types", "full_attention_interval",
                           "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim",
                           "linear_value_head_dim", "linear_conv_kernel_dim"});
  return llama_style::config_keys(own);
}

std::vector<std::string> multimodal_keys() {
  return {"text_config",    "vision_config",         "image_token_id",
          "video_token_id", "vision_start_token_id", "vision_end_token_id"};
}

ExpertsSpec experts(const HfConfig& config, int64_t layer) {
  const std::string prefix = llama_style::layer_prefix(layer) + "mlp.";
  ExpertsSpec spec = llama_style::experts(config, layer, "num_experts", "moe_intermediate_size");
  spec.activation = read_activation(config, "hidden_act");
  const MlpSpec shared =
      llama_style::gated_mlp(prefix + "shared_expert.", spec.hidden,
                             config.size("shared_expert_intermediate_size"), spec.activation);
  spec.shared = {shared, prefix + "shared_expert_gate"};
  return spec;
}

Architecture describe(const HfConfig& config, Projections projections,
                      const std::function<BlockKind(int64_t layer)>& feed_forward) {
  const std::vector<std::string>& types = config.texts("layer_types");
  if (std::ssize(types) != read_layer_count(config, "num_hidden_layers"))
    config.refuse("layer_types", "one entry per layer");
  Architecture model = llama_style::without_layers(config);
  model.final_norm.weight_offset = 1;
  model.carried_tensors = {"mtp."};
  if (projections == Projections::separate) {
    // transformers' text-only classes of Qwen3.5 read and write the multimodal model's names.
    model.renamings = {{"model.", "model.language_model."}};
    model.carried_tensors.emplace_back("model.visual.");
  }
  for (int64_t layer = 0; layer < std::ssize(types); ++layer) {
    const auto norm = [&](const char* name) {
      return offset_norm(config, llama_style::layer_prefix(layer) + name, model.hidden);
    };
    if (types[layer] != "linear_attention" && types[layer] != "full_attention")
      config.refuse("layer_types", "linear_attention and full_attention");
    const BlockKind mixer = types[layer] == "linear_attention"
                                ? BlockKind(delta_net(config, layer, projections))
                                : BlockKind(gated_attention(config, layer, model));
    const BlockKind second = feed_forward(layer);
    model.layers.push_back(
        {{{norm("input_layernorm"), mixer}, {norm("post_attention_layernorm"), second}}});
  }
  return model;
}

Architecture describe_multimodal(const HfConfig& config) {
  Architecture model = describe_text_model(config, "model.language_model.", {"model.visual."});
  if (!model.ropes.empty()) {
    model.images.emplace().rope_axes =
        read_rope_axes(config, "text_config.rope_parameters", model.ropes.front(), {11, 11, 10});
  }
  return model;
}

}  // namespace rollmesh::schema::qwen_hybrid
