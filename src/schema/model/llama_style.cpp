#include "schema/model/llama_style.h"

#include <algorithm>

#include "base/error.h"

namespace rollmesh::schema::llama_style {

std::vector<std::string> config_keys(const std::vector<std::string>& own) {
  std::vector<std::string> keys = {"hidden_size",          "intermediate_size",
                                   "num_hidden_layers",    "num_attention_heads",
                                   "num_key_value_heads",  "head_dim",
                                   "rms_norm_eps",         "max_position_embeddings",
                                   "rope_parameters",      "rope_scaling",
                                   "rope_theta",           "original_max_position_embeddings",
                                   "partial_rotary_factor"};
  keys.insert(keys.end(), own.begin(), own.end());
  return keys;
}

std::string layer_prefix(int64_t layer) { return concat("model.layers.", layer, "."); }

NormSpec rms_norm(const HfConfig& config, std::string module, int64_t width) {
  return {std::move(module), width, config.number("rms_norm_eps")};
}

AttentionSpec attention(const HfConfig& config, int64_t layer) {
  const std::string prefix = layer_prefix(layer) + "self_attn.";
  const int64_t hidden = config.size("hidden_size");
  const int64_t heads = config.size("num_attention_heads");
  const int64_t kv_heads = config.size_or("num_key_value_heads", heads);
  if (heads % kv_heads != 0)
    config.refuse("num_key_value_heads", "divisors of num_attention_heads");
  const int64_t head_size = config.size_or("head_dim", hidden / heads);
  if (head_size == 0 || head_size % 2 != 0) config.refuse("head_dim", "even sizes");
  return {.hidden = hidden,
          .heads = heads,
          .kv_heads = kv_heads,
          .head_size = head_size,
          .qkv = {{prefix + "q_proj", prefix + "k_proj", prefix + "v_proj"}},
          .output = {{prefix + "o_proj"}}};
}

void add_head_norms(const HfConfig& config, int64_t layer, AttentionSpec& attention) {
  const std::string prefix = layer_prefix(layer) + "self_attn.";
  attention.query_norm = rms_norm(config, prefix + "q_norm", attention.head_size);
  attention.key_norm = rms_norm(config, prefix + "k_norm", attention.head_size);
}

RopeSpec layer_rope(const HfConfig& config, int64_t layer, int64_t head_size) {
  return read_rope(config, "rope_parameters." + config.texts("layer_types").at(layer), head_size);
}

MlpSpec mlp(const HfConfig& config, int64_t layer, const std::string& activation_key) {
  const int64_t hidden = config.size("hidden_size");
  const int64_t intermediate = config.size("intermediate_size");
  return gated_mlp(layer_prefix(layer) + "mlp.", hidden, intermediate,
                   read_activation(config, activation_key));
}

MlpSpec gated_mlp(const std::string& prefix, int64_t hidden, int64_t intermediate,
                  ActivationFunction activation) {
  return {.hidden = hidden,
          .intermediate = intermediate,
          .up = {{prefix + "gate_proj", prefix + "up_proj"}},
          .down = {{prefix + "down_proj"}},
          .activation = activation};
}

ExpertsSpec experts(const HfConfig& config, int64_t layer, const std::string& count_key,
                    const std::string& size_key, const std::string& top_k_key) {
  // Each expert may have tensors of its own, which are listed before any weight is read.
  constexpr int64_t max_experts = 1024;
  const std::string prefix = layer_prefix(layer) + "mlp.";
  ExpertsSpec spec = {
      .router = {prefix + "gate"},
      .module = prefix + "experts",
      .original_up = {prefix + "experts.*.gate_proj.weight", prefix + "experts.*.up_proj.weight"},
      .original_down = {prefix + "experts.*.down_proj.weight"}};
  spec.hidden = config.size("hidden_size");
  spec.intermediate = config.size(size_key);
  spec.experts = config.size(count_key);
  spec.top_k = config.size(top_k_key);
  if (spec.experts > max_experts)
    config.refuse(count_key, concat("at most ", max_experts, " experts"));
  if (spec.top_k > spec.experts) config.refuse(top_k_key, "at most " + count_key);
  return spec;
}

bool has_experts(const HfConfig& config, int64_t layer) {
  const bool is_listed = config.has("mlp_only_layers") &&
                         std::ranges::count(config.numbers("mlp_only_layers"), real(layer)) > 0;
  return !is_listed && (layer + 1) % config.size_or("decoder_sparse_step", 1) == 0;
}

Architecture without_layers(const HfConfig& config) {
  Architecture model = {.embedding = "model.embed_tokens",
                        .base_model_prefix = "model.",
                        .ignored_tensors = {"rotary_emb.inv_freq"}};
  model.hidden = config.size("hidden_size");
  model.max_positions = config.size("max_position_embeddings");
  // YaRN is often added to a config whose `max_position_embeddings` stays the original context.
  for (const char* section : {"rope_parameters", "rope_parameters.full_attention"}) {
    const HfConfig rope = config.section(section);
    if (!rope.has("rope_type") || rope.text("rope_type") != "yarn" || !rope.has("factor")) continue;
    constexpr double max_factor = 1024;
    const double factor = std::clamp(rope.number("factor"), 1.0, max_factor);
    const double extended = factor * real(rope.size("original_max_position_embeddings"));
    model.max_positions = std::max(model.max_positions, static_cast<int64_t>(extended));
  }
  model.final_norm = rms_norm(config, "model.norm", model.hidden);
  return model;
}

Architecture describe(const HfConfig& config, const EditLayer& edit) {
  return describe(config, read_rope(config, "rope_parameters", attention(config, 0).head_size),
                  edit);
}

Architecture describe(const HfConfig& config, const RopeSpec& rope, const EditLayer& edit) {
  Architecture model = without_layers(config);
  for (int64_t layer = 0; layer < read_layer_count(config, "num_hidden_layers"); ++layer) {
    const auto norm = [&](const char* name) {
      return rms_norm(config, layer_prefix(layer) + name, model.hidden);
    };
    AttentionSpec mixer = attention(config, layer);
    MlpSpec feed_forward = mlp(config, layer, "hidden_act");
    mixer.rope = model.add_rope(rope);
    edit(layer, mixer, feed_forward);
    model.layers.push_back(
        {{{norm("input_layernorm"), mixer}, {norm("post_attention_layernorm"), feed_forward}}});
  }
  return model;
}

LayerSpec post_norm_layer(const HfConfig& config, int64_t layer, AttentionSpec mixer) {
  const auto norm = [&](const char* name, int64_t width) {
    return rms_norm(config, layer_prefix(layer) + name, width);
  };
  mixer.qkv.has_bias = mixer.output.has_bias = config.flag_or("attention_bias", false);
  mixer.query_norm = norm("self_attn.q_norm", mixer.query_dim().size());
  mixer.key_norm = norm("self_attn.k_norm", mixer.kv_dim().size());
  mixer.norms_span_heads = true;
  const MlpSpec feed_forward = mlp(config, layer, "hidden_act");
  const NormSpec after_mixer = norm("post_attention_layernorm", mixer.hidden);
  const NormSpec after_mlp = norm("post_feedforward_layernorm", mixer.hidden);
  return {{{.kind = mixer, .output_norm = after_mixer},
           {.kind = feed_forward, .output_norm = after_mlp}}};
}

void apply_multipliers(const HfConfig& config, Architecture& model) {
  if (config.number("logits_scaling") == 0) config.refuse("logits_scaling", "numbers other than 0");
  model.embedding_scale = config.number("embedding_multiplier");
  model.logit_scale = 1 / config.number("logits_scaling");
  for (LayerSpec& layer : model.layers) {
    for (BlockSpec& block : layer.blocks) {
      block.output_scale = config.number("residual_multiplier");
      if (auto* mixer = std::get_if<AttentionSpec>(&block.kind))
        mixer->scale = config.number("attention_multiplier");
    }
  }
}

std::vector<std::string> multiplier_keys(std::vector<std::string> own) {
  own.insert(own.begin(), {"embedding_multiplier", "attention_multiplier", "residual_multiplier",
                           "logits_scaling"});
  return own;
}

bool read_required_flag(const HfConfig& config, const std::string& key) {
  if (!config.has(key)) throw InputError(concat("config.json: ", key, " must be true or false."));
  return config.flag_or(key, false);
}

void add_grouped_experts(const HfConfig& config, Architecture& model) {
  const ActivationFunction activation = read_activation(config, "hidden_act");
  const double dense_layers = config.number("first_k_dense_replace");
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    if (real(layer) < dense_layers) continue;
    ExpertsSpec spec = experts(config, layer, "n_routed_experts", "moe_intermediate_size");
    spec.activation = activation;
    RouterSpec& router = spec.router;
    router.is_sigmoid = router.keeps_float32 = true;
    router.selection_bias = router.module + ".e_score_correction_bias";
    router.renormalizes = read_required_flag(config, "norm_topk_prob");
    router.scale = config.number("routed_scaling_factor");
    router.groups = config.size("n_group");
    router.top_groups = config.size("topk_group");
    const int64_t group_size = spec.experts / router.groups;
    if (spec.experts % router.groups != 0 || group_size < 2)
      config.refuse("n_group", "equal groups of two or more experts");
    if (router.top_groups > router.groups || router.top_groups * group_size < spec.top_k)
      config.refuse("topk_group", "from as many groups as hold num_experts_per_tok up to n_group");
    const int64_t shared_size = spec.intermediate * config.size("n_shared_experts");
    spec.shared = {gated_mlp(layer_prefix(layer) + "mlp.shared_experts.", spec.hidden, shared_size,
                             activation)};
    model.layers[layer].blocks.back().kind = spec;
  }
}

std::vector<std::string> grouped_experts_keys(std::vector<std::string> own) {
  own.insert(own.begin(),
             {"hidden_act", "first_k_dense_replace", "n_routed_experts", "num_local_experts",
              "num_experts_per_tok", "moe_intermediate_size", "n_shared_experts", "norm_topk_prob",
              "routed_scaling_factor", "n_group", "topk_group"});
  return own;
}

void carry_prediction_layers(const HfConfig& config, Architecture& model) {
  // The makers' files have the first key. transformers may write either.
  for (const char* key : {"num_nextn_predict_layers", "num_mtp_layers"}) {
    if (config.number_or(key, 0) == 0) continue;
    for (int64_t index = 0; index < read_layer_count(config, key); ++index)
      model.carried_tensors.push_back(layer_prefix(std::ssize(model.layers) + index));
  }
}

}  // namespace rollmesh::schema::llama_style
