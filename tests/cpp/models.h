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
