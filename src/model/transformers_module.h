#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "model/forward_context.h"
#include "model/modules/module_context.h"

// The interface to a transformers module, which the surrounding Python program runs.
namespace rollmesh::model {

// One pass through the module.
struct ModuleInput {
  Tensor ids;
  Tensor positions;
  Tensor slots;
  std::vector<kernels::Segment> segments;
  // The keys and values of each call of paged attention. If it is empty, the batch holds whole
  // sequences, and each token's slot is its row.
  std::vector<std::vector<Tensor>> cache;
  std::vector<std::vector<Tensor>> cache_grads;  // as in `PromptCache::grads`
  // The rows of each served LoRA adapter, and the context that finds that adapter's weights.
  std::vector<std::pair<Range, const ModuleContext*>> adapted;
  Tensor dropout_keys = {};  // see `ForwardContext`
};

// Its functions return the head's input, [tokens, hidden], in float32.
struct TransformersModule {
  using Forward = std::function<Tensor(const ModuleInput&)>;
  // Takes the gradient of the head's input, and adds to the weights' gradients.
  using Backward = std::function<void(const Tensor& grad)>;

  // Returns a function for inference. With `has_cache`, that function keeps the model's own cache
  // in the segments' state slots, for as long as it exists.
  std::function<Forward(bool has_cache)> open_forward;
  std::function<std::pair<Tensor, Backward>(const ModuleInput&, bool recompute)> record;
};

// Builds the module of a `schema::TransformersSpec::description` on the weights that `context`
// finds. The context outlives the result.
using OpenModule =
    std::function<TransformersModule(const std::string& description, const ModuleContext* context)>;

}  // namespace rollmesh::model
