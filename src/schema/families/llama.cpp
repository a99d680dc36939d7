#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_llama(const HfConfig& config) {
  // transformers' Llama ignores these keys in a plain forward pass but obeys them in its KV cache,
  // so they have no single meaning and are refused.
  for (const char* key : {"sliding_window", "attention_chunk_size"})
    config.require_absent(key, "Llama with full attention");
  return llama_style::describe(config, [&](int64_t, AttentionSpec& attention, MlpSpec& mlp) {
    attention.qkv.has_bias = attention.output.has_bias = config.flag_or("attention_bias", false);
    mlp.up.has_bias = mlp.down.has_bias = config.flag_or("mlp_bias", false);
  });
}

}  // namespace

Family llama() {
  return {"llama", "LlamaForCausalLM", "LlamaForSequenceClassification", describe_llama,
          llama_style::config_keys({"hidden_act", "attention_bias", "mlp_bias"})};
}

}  // namespace rollmesh::schema::families
