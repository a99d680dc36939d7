#include "schema/model/transformers_model.h"

#include <algorithm>

namespace rollmesh::schema {
namespace {

// Splits a name such as "lm_head.weight" at its last dot, and returns the module's name.
std::string owner_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

ParamSpec describe_tensor(const Json& tensor, ParamSite site) {
  const std::string name = tensor.at("engine_name");
  const std::string role = tensor.at("role");
  const Shape shape = tensor.at("engine_shape");
  ParamSpec param = {.parts = {{name, {0, shape.front()}}},
                     .kind = ParamKind::tensor,
                     .shape = shape,
                     .site = site,
                     .tp_split = Replicated()};
  param.keeps_float32 = tensor.at("keeps_float32");
  param.is_buffer = role == "buffer" || role == "bytes";
  if (role == "embedding" || role == "head" || role == "head_bias") {
    param.parts.front().module = owner_of(name);
    param.kind = role == "head_bias" ? ParamKind::bias : ParamKind::weight;
    if (role != "head_bias") param.lora = LoraUse::token_rows;
    if (role != "embedding") param.site = {ParamSite::Part::head};
  }
  return param;
}

LinearSpec describe_adapted_linear(const Json& tensor) {
  const bool is_transposed = tensor.at("role") == "conv1d";
  const Shape shape = tensor.at("engine_shape");
  StoredLinear stored = {.modules = {owner_of(tensor.at("engine_name"))}};
  stored.transposed = is_transposed;
  return LinearSpec::column_parallel(std::move(stored), shape.at(is_transposed ? 0 : 1),
                                     {SplitDim::features(shape.at(is_transposed ? 1 : 0))});
}

BlockFootprint measure_layer(const Json& layer, int64_t hidden) {
  const int64_t saved = layer.at("saved_width");
  const int64_t other_weights = layer.at("other_weights");
  BlockFootprint footprint;
  // The widths were measured in float32, and transformers keeps much of that in bfloat16 too.
  footprint.activations = {{.width = saved, .is_cached = false, .is_float32 = true}};
  footprint.pointwise_width = saved;
  footprint.temporary_width = layer.at("temporary_width");
  if (other_weights > 0)
    footprint.matmuls.push_back({hidden, ceil_div(other_weights, hidden), /*modules=*/0});
  return footprint;
}

void add_block(LayerSpec& layer, TransformersBlockSpec block) {
  layer.blocks.push_back({.input_norm = std::nullopt, .kind = std::move(block)});
}

// Adds a block for each call of the attention function. Their order must be that of the calls, but
// their layers matter only to the planner.
void add_attention_calls(const Json& calls, std::vector<LayerSpec>& layers) {
  for (std::size_t index = 0; index < calls.size(); ++index) {
    const Json& call = calls[index];
    const int64_t size = call.at("size");
    TransformersBlockSpec block;
    block.kept = StateSpec{SplitDim::kv_heads(call.at("kv_heads"), size), 2};
    block.measured.attention_heads = call.at("heads");
    block.measured.attention_width = block.measured.attention_heads * size;
    block.measured.window = call.at("window");
    add_block(layers[index * layers.size() / calls.size()], std::move(block));
  }
}

// The cache object exists twice while it is rebuilt for another set of sequences. Every such model
// has state for each sequence, since that makes the scheduler assign state slots.
void add_own_cache(const Json& cache, std::vector<LayerSpec>& layers) {
  const int64_t token_width = cache.at("token_width");
  const int64_t sequence_width = cache.at("sequence_width");
  const auto share = [&](int64_t width) {
    return SplitDim::features(std::max<int64_t>(1, ceil_div(width, std::ssize(layers))));
  };
  for (LayerSpec& layer : layers) {
    if (token_width > 0) add_block(layer, {.kept = StateSpec{share(token_width), 2}});
    add_block(layer, {.kept = StateSpec{share(sequence_width), 2, /*is_per_sequence=*/true}});
  }
}

}  // namespace

ModelSpec describe_transformers_model(const std::string& description) {
  const Json given = Json::parse(description);
  Architecture model;
  model.hidden = given.at("hidden");
  model.vocabulary = given.at("vocabulary");
  model.max_positions = given.at("max_positions");
  model.embedding = given.at("embedding");
  model.lm_head = given.at("lm_head");
  model.ties_embedding = given.at("ties_embedding");
  model.logit_scale = given.at("logit_scale");
  model.logit_cap = given.at("logit_cap");
  model.config = Json{{"model_type", given.at("model_type")}}.get<HfConfig>();

  TransformersSpec spec;
  spec.description = description;
  spec.causal_lm_class = given.at("causal_lm_class");
  spec.classifier_class = given.at("classifier_class");
  spec.has_own_cache = !given.at("own_cache").is_null();
  std::vector<TransformersBlockSpec> blocks(given.at("layers").size());
  for (const Json& tensor : given.at("tensors")) {
    // A model with a scalar head is loaded from files that may have this bias.
    if (tensor.at("role") == "head_bias")
      model.ignored_tensors.push_back(tensor.at("engine_name").get<std::string>());
    if (tensor.at("layer").is_null()) {
      spec.params.push_back(describe_tensor(tensor, {ParamSite::Part::embedding}));
      continue;
    }
    const int64_t layer = tensor.at("layer");
    if (tensor.at("role") == "linear" || tensor.at("role") == "conv1d") {
      blocks.at(layer).adapted.push_back(describe_adapted_linear(tensor));
    } else {
      blocks.at(layer).others.push_back(describe_tensor(tensor, {ParamSite::Part::layer, layer}));
    }
  }
  for (TransformersBlockSpec& block : blocks) {
    block.measured = measure_layer(given.at("layers").at(model.layers.size()), model.hidden);
    add_block(model.layers.emplace_back(), std::move(block));
  }
  add_attention_calls(given.at("attention"), model.layers);
  if (spec.has_own_cache) add_own_cache(given.at("own_cache"), model.layers);
  model.transformers = std::move(spec);
  return {std::make_shared<const Architecture>(std::move(model))};
}

}  // namespace rollmesh::schema
