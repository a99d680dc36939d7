#include "schema/model/param_spec.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <stdexcept>

#include "base/error.h"

namespace rollmesh::schema {
namespace {

constexpr int64_t vector_only = 0;

struct Module {
  Role role;
  std::vector<int64_t> outputs;  // of each stacked part
  int64_t inputs;
  bool has_bias;
};

Module norm(const ModelSpec& model, Role role, int64_t width) {
  return {role, {width}, vector_only, model.layer_norm};
}

std::vector<Module> layer_modules(const ModelSpec& model) {
  const std::vector<int64_t> mlp_in(model.gated ? 2 : 1, model.intermediate);
  const std::vector<int64_t> qkv = {model.query_width(), model.kv_width(), model.kv_width()};
  std::vector<Module> modules = {
      norm(model, Role::attention_norm, model.hidden),
      {Role::qkv, qkv, model.hidden, model.qkv_bias},
      {Role::attention_out, {model.hidden}, model.query_width(), model.attention_out_bias},
      norm(model, Role::mlp_norm, model.hidden),
      {Role::mlp_in, mlp_in, model.hidden, model.mlp_bias},
      {Role::mlp_out, {model.hidden}, model.intermediate, model.mlp_bias}};
  if (model.head_norms) {
    modules.push_back(norm(model, Role::query_norm, model.head_size));
    modules.push_back(norm(model, Role::key_norm, model.head_size));
  }
  return modules;
}

std::vector<Module> outer_modules(const ModelSpec& model) {
  std::vector<Module> modules = {{Role::embedding, {model.vocabulary}, model.hidden, false},
                                 norm(model, Role::final_norm, model.hidden)};
  if (!model.has_rope()) {
    modules.push_back({Role::positions, {model.max_positions}, model.hidden, false});
  }
  if (model.scalar_head) {
    modules.push_back({Role::score, {model.hidden}, 1, false});
  } else if (!model.tied) {
    modules.push_back({Role::head, {model.vocabulary}, model.hidden, false});
  }
  return modules;
}

ParamSpec make_weight(const Names& names, const Module& module, int64_t layer, Form form) {
  constexpr std::array endings = {".weight", ".bias", ".lora_A.weight", ".lora_B.weight",
                                  ".token_adapter.trainable_tokens_delta"};
  const bool is_score = module.role == Role::score;
  std::string prefix = module.role == Role::head || is_score ? "" : names.body;
  if (layer != no_layer) prefix += concat(names.layers, layer, ".");
  const int64_t rows = std::reduce(module.outputs.begin(), module.outputs.end());
  const bool is_matrix = form != Form::bias && module.inputs != vector_only;
  ParamSpec weight{.role = module.role,
                   .layer = layer,
                   .form = form,
                   .shape = is_matrix ? Shape{rows, module.inputs} : Shape{rows},
                   .parts = {},
                   .transposed = is_score || (is_matrix && form == Form::weight &&
                                              layer != no_layer && names.transposed)};
  const std::vector<std::string>& stored = names.modules.at(module.role);
  int64_t first = 0;
  for (int64_t index = 0; index < std::ssize(stored); ++index) {
    const int64_t size = stored.size() == 1 ? rows : module.outputs[index];
    weight.parts.push_back(
        {prefix + stored[index] + endings.at(static_cast<std::size_t>(form)), {first, size}});
    first += size;
  }
  return weight;
}

// What trains of a module under LoRA.
std::vector<ParamSpec> adapt(const ModelSpec& model, const Names& names, const Module& module,
                             int64_t layer) {
  const int64_t rank = model.lora_rank;
  std::vector<ParamSpec> weights;
  if (module.role == Role::score) {
    weights = {make_weight(names, module, layer, Form::weight)};
  } else if (module.role == Role::embedding || module.role == Role::head) {
    const int64_t rows = std::ssize(trainable_tokens(model, module.role));
    if (rows > 0)
      weights = {
          make_weight(names, {module.role, {rows}, module.inputs, false}, layer, Form::tokens)};
  } else if (layer != no_layer && module.inputs != vector_only) {
    const std::vector<int64_t> ranks(names.modules.at(module.role).size(), rank);
    weights = {make_weight(names, {module.role, ranks, module.inputs, false}, layer, Form::down),
               make_weight(names, {module.role, module.outputs, rank, false}, layer, Form::up)};
  }
  for (ParamSpec& weight : weights) {
    for (Part& part : weight.parts) part.name.insert(0, adapter_prefix);
  }
  return weights;
}

std::string show(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const int64_t size : shape) sizes.push_back(std::to_string(size));
  return concat("[", join(sizes), "]");
}

[[noreturn]] void refuse_checkpoint(const std::string& fault) {
  throw InputError(fault + ". Use the config.json and weights that were saved together.");
}

}  // namespace

std::vector<ParamSpec> list_params(const ModelSpec& model) {
  const Names& names = find_family(model.family).names;
  std::vector<ParamSpec> weights;
  for (int64_t layer = no_layer; layer < model.layers(); ++layer) {
    for (const Module& module : layer == no_layer ? outer_modules(model) : layer_modules(model)) {
      if (model.lora_rank > 0) {
        std::ranges::move(adapt(model, names, module, layer), std::back_inserter(weights));
        continue;
      }
      weights.push_back(make_weight(names, module, layer, Form::weight));
      if (module.has_bias) weights.push_back(make_weight(names, module, layer, Form::bias));
    }
  }
  return weights;
}

Shape stored_shape(const ParamSpec& weight, const Part& part) {
  Shape shape = weight.shape;
  shape.front() = part.rows.size;
  if (weight.transposed) std::ranges::reverse(shape);
  return shape;
}

ModelSpec with_trainable_tokens(ModelSpec model, std::vector<int64_t> embedding,
                                std::vector<int64_t> head) {
  const auto is_valid = [&](const std::vector<int64_t>& ids) {
    return std::ranges::adjacent_find(ids, std::greater_equal{}) == ids.end() &&
           find_tokens(ids, {0, model.vocabulary}).size == std::ssize(ids);
  };
  const bool has_own_head = !model.tied && !model.scalar_head;
  if (model.lora_rank == 0 || !is_valid(embedding) || !is_valid(head) ||
      (!head.empty() && !has_own_head)) {
    throw std::invalid_argument("these are no rows that the model's adapter can have");
  }
  model.embedding_tokens = std::move(embedding);
  model.head_tokens = std::move(head);
  return model;
}

const std::vector<int64_t>& trainable_tokens(const ModelSpec& model, Role role) {
  return role == Role::head ? model.head_tokens : model.embedding_tokens;
}

Range find_tokens(const std::vector<int64_t>& tokens, Range ids) {
  const auto first = std::ranges::lower_bound(tokens, ids.first);
  return {first - tokens.begin(), std::ranges::lower_bound(tokens, ids.end()) - first};
}

std::string embedding_name(const ModelSpec& model) {
  const Names& names = find_family(model.family).names;
  return names.body + names.modules.at(Role::embedding).front() + ".weight";
}

std::string head_name(const ModelSpec& model) {
  return find_family(model.family).names.modules.at(Role::head).front() + ".weight";
}

std::string score_name(const ModelSpec& model) {
  return find_family(model.family).names.modules.at(Role::score).front() + ".weight";
}

std::map<std::string, std::string> match_checkpoint(const ModelSpec& model,
                                                    const std::map<std::string, Shape>& stored) {
  const Names& names = find_family(model.family).names;
  std::map<std::string, std::string> matches;
  std::set<std::string> used = {head_name(model)};
  for (const ParamSpec& weight : list_params(model)) {
    for (const Part& part : weight.parts) {
      auto found = stored.find(part.name);
      if (found == stored.end() && part.name.starts_with(names.body)) {
        found = stored.find(part.name.substr(names.body.size()));
      }
      if (found == stored.end()) refuse_checkpoint("the weights lack " + part.name);
      if (found->second != stored_shape(weight, part)) {
        refuse_checkpoint(concat(found->first, " has shape ", show(found->second),
                                 ", but config.json implies ", show(stored_shape(weight, part))));
      }
      matches[part.name] = found->first;
      used.insert(found->first);
    }
  }
  for (const auto& entry : stored) {
    const auto is_buffer = [&](const std::string& end) { return entry.first.ends_with(end); };
    if (!used.contains(entry.first) && std::ranges::none_of(names.buffers, is_buffer)) {
      refuse_checkpoint(concat("the weights hold ", entry.first, ", which config.json's ",
                               model.family, " model has no place for"));
    }
  }
  return matches;
}

}  // namespace rollmesh::schema
