#pragma once

#include <map>
#include <string>
#include <vector>

#include "schema/families/family.h"
#include "schema/model/model_spec.h"
#include "schema/parallel/param_slice.h"

namespace rollmesh::schema {

using Shape = std::vector<int64_t>;

inline constexpr int64_t no_layer = -1;

// Rows of a weight that a checkpoint stores as one tensor.
struct Part {
  std::string name;
  Range rows;
};

// What a tensor is to its module. An adapter adds `up` times `down` to the module's matrix. Its
// `tokens` take the place of some rows of the embedding or the head.
enum class Form { weight, bias, down, up, tokens };

// What PEFT puts before the names of an adapter's tensors.
inline constexpr const char* adapter_prefix = "base_model.model.";

// One tensor of the decoder. Matrices are [outputs, inputs].
struct ParamSpec {
  Role role = Role::embedding;
  int64_t layer = no_layer;
  Form form = Form::weight;
  Shape shape;
  std::vector<Part> parts;
  bool transposed = false;  // in the checkpoint

  [[nodiscard]] Rect box() const { return {{0, shape[0]}, {0, shape.size() == 2 ? shape[1] : 1}}; }
};

// A tied head has no entry of its own. Stacked modules have an adapter each, stacked likewise.
std::vector<ParamSpec> list_params(const ModelSpec& model);

Shape stored_shape(const ParamSpec& weight, const Part& part);

// A model with LoRA, whose adapter also has these ids' rows. Throws std::invalid_argument unless
// they rise and lie in the vocabulary, and unless a tied or scalar head gets none.
ModelSpec with_trainable_tokens(ModelSpec model, std::vector<int64_t> embedding,
                                std::vector<int64_t> head);
// Those of the embedding or the head.
const std::vector<int64_t>& trainable_tokens(const ModelSpec& model, Role role);
// The indices of those of the rising `tokens` that lie in `ids`.
Range find_tokens(const std::vector<int64_t>& tokens, Range ids);

std::string embedding_name(const ModelSpec& model);
// The name of the head's matrix, which checkpoints of tied models may or may not hold.
std::string head_name(const ModelSpec& model);
std::string score_name(const ModelSpec& model);

// Maps each part's name to its name in a checkpoint that holds the `stored` tensors. Throws
// InputError for a tensor that is missing, has another shape, or would go unused.
std::map<std::string, std::string> match_checkpoint(const ModelSpec& model,
                                                    const std::map<std::string, Shape>& stored);

}  // namespace rollmesh::schema
