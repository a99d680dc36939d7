#include "model/derived_weights.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <set>

#include "base/random.h"

namespace rollmesh::model {
namespace {

// The name of the matrix whose rows a weight of the form `tokens` replaces.
std::string replaced_name(const schema::ModelSpec& model, const schema::ParamSpec& weight) {
  return weight.role == schema::Role::head ? schema::head_name(model)
                                           : schema::embedding_name(model);
}

Tensor replaced_rows(const schema::ModelSpec& model, const schema::ParamSpec& weight) {
  return at::tensor(schema::trainable_tokens(model, weight.role));
}

}  // namespace

StateDict add_scalar_head(const schema::ModelSpec& model, StateDict source) {
  const std::string score = schema::score_name(model);
  const schema::Shape shape = {1, model.hidden};
  if (!source.shapes.emplace(score, shape).second) return source;
  source.read = [score, shape, read = std::move(source.read)](const std::string& name) {
    return name == score ? at::zeros(shape) : read(name);
  };
  return source;
}

StateDict init_adapters(const schema::ModelSpec& model, const StateDict& base, int64_t seed) {
  return make_state_dict(
      model,
      [model, base, seed,
       weights = schema::list_params(model)](const ParamRegion& stored) -> Tensor {
        const auto [rows, columns] = stored.rect;
        const schema::ParamSpec& weight = weights.at(stored.param);
        const schema::Form form = weight.form;
        if (form == schema::Form::tokens) {
          const auto names = schema::match_checkpoint(schema::base_of(model), base.shapes);
          return base.read(names.at(replaced_name(model, weight)))
              .index_select(0, replaced_rows(model, weight));
        }
        if (form == schema::Form::weight) return base.read(schema::score_name(model)).t();
        Tensor values = at::zeros({rows.size, columns.size});
        if (form == schema::Form::up) return values;
        // The generator takes 32 bits of its seed.
        const auto own_seed =
            static_cast<std::uint32_t>(std::ldexp(uniform({seed, stored.param, rows.first}), 32));
        const double bound = 1 / std::sqrt(columns.size);
        return values.uniform_(-bound, bound, at::detail::createCPUGenerator(own_seed));
      });
}

StateDict merge_adapters(const schema::ModelSpec& model, const StateDict& base,
                         const StateDict& adapters) {
  const schema::ModelSpec plain = schema::base_of(model);
  const std::map<std::string, std::string> names = schema::match_checkpoint(plain, base.shapes);
  StateDict merged;
  std::set<std::string> transposed;
  for (const auto& [name, stored] : names) merged.shapes[name] = base.shapes.at(stored);
  for (const schema::ParamSpec& weight : schema::list_params(plain)) {
    if (weight.transposed) transposed.insert(weight.parts.front().name);
  }
  std::map<std::string, schema::ParamSpec> replacements;
  for (const schema::ParamSpec& weight : schema::list_params(model)) {
    if (weight.form == schema::Form::tokens) replacements[replaced_name(model, weight)] = weight;
  }
  merged.read = [=, scale = model.lora_scale](const std::string& name) {
    const std::string own = schema::adapter_prefix + name;
    if (adapters.shapes.contains(own)) return adapters.read(own);
    Tensor weight = base.read(names.at(name)).to(at::kFloat, false, /*copy=*/true);
    if (const auto found = replacements.find(name); found != replacements.end()) {
      const schema::ParamSpec& rows = found->second;
      return weight.index_copy_(0, replaced_rows(model, rows),
                                adapters.read(rows.parts.front().name).to(at::kCPU, at::kFloat));
    }
    const std::string module = own.substr(0, own.rfind('.'));
    if (!name.ends_with(".weight") || !adapters.shapes.contains(module + ".lora_A.weight"))
      return weight;
    const auto factor = [&](const char* ending) { return adapters.read(module + ending).cpu(); };
    (transposed.contains(name) ? weight.t() : weight)
        .addmm_(factor(".lora_B.weight"), factor(".lora_A.weight"), 1, scale);
    return weight;
  };
  return merged;
}

}  // namespace rollmesh::model
