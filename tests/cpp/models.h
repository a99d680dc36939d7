#pragma once

#include "schema/model/family.h"

namespace rollmesh::testing {

// A model of a Llama-style family, from the keys of config.json that matter to a test.
inline schema::ModelSpec make_spec(const std::string& model_type, int64_t layers,
                                   const Json& keys) {
  Json config = {{"model_type", model_type},
                 {"num_hidden_layers", layers},
                 {"max_position_embeddings", 512},
                 {"hidden_act", "silu"},
                 {"rms_norm_eps", 1e-6},
                 {"rope_parameters", {{"rope_type", "default"}, {"rope_theta", 1000}}}};
  if (model_type.starts_with("qwen"))
    config["layer_types"] = std::vector<std::string>(layers, "full_attention");
  config.update(keys);
  return schema::describe_model(config);
}

// A Qwen3.5 whose second layer has attention, and whose other two have delta nets.
inline schema::ModelSpec make_hybrid_spec(Json keys) {
  keys.update({{"layer_types", {"linear_attention", "full_attention", "linear_attention"}},
               {"linear_num_key_heads", 2},
               {"linear_num_value_heads", 4},
               {"linear_key_head_dim", 5},
               {"linear_value_head_dim", 3},
               {"linear_conv_kernel_dim", 4}});
  return make_spec("qwen3_5_text", 3, keys);
}

// The same model with an edited architecture. It cannot be sent to workers, which would describe it
// from its config again.
template <class Edit>
schema::ModelSpec edit_architecture(schema::ModelSpec spec, const Edit& edit) {
  schema::Architecture architecture = *spec.architecture;
  edit(architecture);
  spec.architecture = std::make_shared<const schema::Architecture>(std::move(architecture));
  return spec;
}

}  // namespace rollmesh::testing
