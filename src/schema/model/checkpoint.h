#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "schema/model/model_spec.h"

// The tensors of a model's Hugging Face checkpoint.
namespace rollmesh::schema {

using TensorShapes = std::map<std::string, Shape>;  // by name

// The names and shapes of the tensors in the model's checkpoint. With LoRA, that is the adapter's
// checkpoint.
TensorShapes list_stored_shapes(const ModelSpec& model,
                                CheckpointFormat format = CheckpointFormat::original);

// The format of a checkpoint of the model, judged by the names of its `stored` tensors.
CheckpointFormat find_format(const ModelSpec& model, const TensorShapes& stored);

// The names of the layers' buffers, and of their matrices that stay in float32 in any model.
std::vector<std::string> list_float32_names(const ModelSpec& model);

std::string embedding_name(const ModelSpec& model);
// The checkpoint of a tied model may or may not hold this tensor.
std::string lm_head_name(const ModelSpec& model);
std::string score_name(const ModelSpec& model);

// The name that transformers' class, or PEFT's wrapper of it, gives one of the model's tensors or
// modules. It differs from the model's own `name` only inside a multimodal model.
std::string transformers_name(const ModelSpec& model, const std::string& name);
// Every name under which a checkpoint may store the tensor, beginning with `transformers_name`.
std::vector<std::string> list_stored_names(const ModelSpec& model, const std::string& name);
// Returns the first of those names that is among the `stored` tensors.
std::optional<std::string> find_stored_name(const ModelSpec& model, const std::string& name,
                                            const TensorShapes& stored);
// Whether a checkpoint's tensor is one of `Architecture::carried_tensors`.
bool is_carried(const ModelSpec& model, const std::string& stored_name);

// Maps each name of `list_stored_shapes`, in the checkpoint's format, to its name among the
// `stored` tensors. Throws InputError for a tensor that is missing, has another shape, or would be
// neither used nor carried over.
std::map<std::string, std::string> match_checkpoint(const ModelSpec& model,
                                                    const TensorShapes& stored);

}  // namespace rollmesh::schema
