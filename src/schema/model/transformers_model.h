#pragma once

#include <string>

#include "schema/model/model_spec.h"

namespace rollmesh::schema {

// The model of `model_impl: transformers`, without LoRA. `description` is the JSON of a
// `ModelDescription`, which python/rollmesh/transformers_model/description.py defines.
//
// A description can name code that workers will run. It must come from the controller's own
// inspection, and never from a model's files.
ModelSpec describe_transformers_model(const std::string& description);

}  // namespace rollmesh::schema
