#pragma once

#include <map>
#include <string>

#include "schema/model/model_spec.h"

// The tensors of a model's Hugging Face checkpoint.
namespace rollmesh::schema {

using TensorShapes = std::map<std::string, Shape>;  // by name

// The names and shapes of the tensors in the model's checkpoint. With LoRA, that is the adapter's
// checkpoint.
TensorShapes list_stored_shapes(const ModelSpec& model);

std::string embedding_name(const ModelSpec& model);
// The checkpoint of a tied model may or may not hold this tensor.
std::string lm_head_name(const ModelSpec& model);
std::string score_name(const ModelSpec& model);

// Maps each name of `list_stored_shapes` to its name among the `stored` tensors of a checkpoint.
// Throws InputError for a tensor that is missing, has another shape, or would go unused.
std::map<std::string, std::string> match_checkpoint(const ModelSpec& model,
                                                    const TensorShapes& stored);

}  // namespace rollmesh::schema
