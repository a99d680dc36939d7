#include "schema/families/family.h"

#include "base/error.h"
#include "schema/model/rope.h"

namespace rollmesh::schema {
namespace {

Activation read_activation(const HfConfig& config, const std::string& key) {
  const std::string& name = config.text(key);
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return Activation::gelu_tanh;
  config.refuse(key, "silu, swish, gelu_new and gelu_pytorch_tanh");
}

void require_flag(const HfConfig& config, const std::string& key, bool supported) {
  if (config.flag_or(key, supported) != supported) config.refuse(key, supported ? "true" : "false");
}

// What Llama, Mistral and Qwen have in common.
ModelSpec describe_rope_decoder(const HfConfig& config) {
  ModelSpec model;
  model.hidden = config.size("hidden_size");
  model.intermediate = config.size("intermediate_size");
  model.heads = config.size("num_attention_heads");
  model.kv_heads = config.size_or("num_key_value_heads", model.heads);
  if (model.heads % model.kv_heads != 0) {
    config.refuse("num_key_value_heads", "divisors of num_attention_heads");
  }
  model.head_size = config.size_or("head_dim", model.hidden / model.heads);
  if (model.head_size == 0 || model.head_size % 2 != 0) config.refuse("head_dim", "even sizes");
  model.max_positions = config.size("max_position_embeddings");
  model.windows.assign(config.size("num_hidden_layers"), 0);
  require_flag(config, "rope_interleaved", false);
  model.rope_frequencies = rope_frequencies(config, model.head_size);
  model.activation = read_activation(config, "hidden_act");
  model.norm_epsilon = config.number("rms_norm_eps");
  return model;
}

ModelSpec describe_llama(const HfConfig& config) {
  ModelSpec model = describe_rope_decoder(config);
  // transformers' Llama ignores these in a forward pass but obeys them in its cache.
  for (const char* key : {"sliding_window", "attention_chunk_size"}) {
    if (config.has(key)) config.refuse(key, "Llama with full attention");
  }
  model.qkv_bias = model.attention_out_bias = config.flag_or("attention_bias", false);
  model.mlp_bias = config.flag_or("mlp_bias", false);
  return model;
}

ModelSpec describe_mistral(const HfConfig& config) {
  ModelSpec model = describe_rope_decoder(config);
  if (config.has("layer_types")) config.refuse("layer_types", "Mistral with one kind of layer");
  model.windows.assign(model.layers(), config.size_or("sliding_window", 0));
  return model;
}

ModelSpec describe_qwen(const HfConfig& config) {
  ModelSpec model = describe_rope_decoder(config);
  const std::vector<std::string>& kinds = config.texts("layer_types");
  if (std::ssize(kinds) != model.layers()) config.refuse("layer_types", "one entry per layer");
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    if (kinds[layer] == "sliding_attention") {
      model.windows[layer] = config.size("sliding_window");
    } else if (kinds[layer] != "full_attention") {
      config.refuse("layer_types", "full_attention and sliding_attention");
    }
  }
  return model;
}

ModelSpec describe_qwen2(const HfConfig& config) {
  ModelSpec model = describe_qwen(config);
  model.qkv_bias = true;
  return model;
}

ModelSpec describe_qwen3(const HfConfig& config) {
  ModelSpec model = describe_qwen(config);
  model.head_norms = true;
  model.qkv_bias = model.attention_out_bias = config.flag_or("attention_bias", false);
  return model;
}

ModelSpec describe_gpt2(const HfConfig& config) {
  require_flag(config, "scale_attn_weights", true);
  require_flag(config, "scale_attn_by_inverse_layer_idx", false);
  require_flag(config, "add_cross_attention", false);
  ModelSpec model;
  model.hidden = config.size("n_embd");
  model.intermediate = config.size_or("n_inner", 4 * model.hidden);
  model.heads = model.kv_heads = config.size("n_head");
  if (model.hidden % model.heads != 0) config.refuse("n_head", "divisors of n_embd");
  model.head_size = model.hidden / model.heads;
  model.max_positions = config.size("n_positions");
  model.windows.assign(config.size("n_layer"), 0);
  model.activation = read_activation(config, "activation_function");
  model.gated = false;
  model.layer_norm = true;
  model.norm_epsilon = config.number("layer_norm_epsilon");
  model.qkv_bias = model.attention_out_bias = model.mlp_bias = true;
  return model;
}

Names llama_names() {
  return {.body = "model.",
          .layers = "layers.",
          .modules = {{Role::embedding, {"embed_tokens"}},
                      {Role::attention_norm, {"input_layernorm"}},
                      {Role::qkv, {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}},
                      {Role::query_norm, {"self_attn.q_norm"}},
                      {Role::key_norm, {"self_attn.k_norm"}},
                      {Role::attention_out, {"self_attn.o_proj"}},
                      {Role::mlp_norm, {"post_attention_layernorm"}},
                      {Role::mlp_in, {"mlp.gate_proj", "mlp.up_proj"}},
                      {Role::mlp_out, {"mlp.down_proj"}},
                      {Role::final_norm, {"norm"}},
                      {Role::head, {"lm_head"}},
                      {Role::score, {"score"}}},
          .buffers = {"rotary_emb.inv_freq"}};
}

Names gpt2_names() {
  return {.body = "transformer.",
          .layers = "h.",
          .modules = {{Role::embedding, {"wte"}},
                      {Role::positions, {"wpe"}},
                      {Role::attention_norm, {"ln_1"}},
                      {Role::qkv, {"attn.c_attn"}},
                      {Role::attention_out, {"attn.c_proj"}},
                      {Role::mlp_norm, {"ln_2"}},
                      {Role::mlp_in, {"mlp.c_fc"}},
                      {Role::mlp_out, {"mlp.c_proj"}},
                      {Role::final_norm, {"ln_f"}},
                      {Role::head, {"lm_head"}},
                      {Role::score, {"score"}}},
          .buffers = {".attn.bias", ".attn.masked_bias"},
          .transposed = true};
}

const std::vector<Family>& families() {
  static const std::vector<Family> known = {
      {"llama", "LlamaForCausalLM", "LlamaForSequenceClassification", describe_llama,
       llama_names()},
      {"mistral", "MistralForCausalLM", "MistralForSequenceClassification", describe_mistral,
       llama_names()},
      {"qwen2", "Qwen2ForCausalLM", "Qwen2ForSequenceClassification", describe_qwen2,
       llama_names()},
      {"qwen3", "Qwen3ForCausalLM", "Qwen3ForSequenceClassification", describe_qwen3,
       llama_names()},
      {"gpt2", "GPT2LMHeadModel", "GPT2ForSequenceClassification", describe_gpt2, gpt2_names()},
  };
  return known;
}

}  // namespace

const Family& find_family(const std::string& model_type) {
  std::vector<std::string> known;
  for (const Family& family : families()) {
    if (family.model_type == model_type) return family;
    known.push_back(family.model_type);
  }
  HfConfig({{"model_type", model_type}}).refuse("model_type", join(known));
}

ModelSpec describe(const HfConfig& config) {
  const Family& family = find_family(config.text("model_type"));
  const auto is = [&](const std::string& architecture) {
    return config.has("architectures") &&
           config.texts("architectures") == std::vector{architecture};
  };
  const bool has_one_label = !config.has("id2label.1");
  const bool scores = is(family.classifier) && has_one_label;
  if (config.has("architectures") && !is(family.architecture) && !scores) {
    config.refuse("architectures",
                  concat(family.architecture, ", and ", family.classifier, " with one label"));
  }
  if (config.has("quantization_config"))
    config.refuse("quantization_config", "unquantised weights");
  if (config.has("auto_map")) config.refuse("auto_map", "models that need no code of their own");
  require_flag(config, "is_causal", true);

  ModelSpec model = family.describe(config);
  model.family = family.model_type;
  model.vocabulary = config.size("vocab_size");
  model.tied = config.flag_or("tie_word_embeddings", false);
  return scores ? with_scalar_head(model) : model;
}

}  // namespace rollmesh::schema
