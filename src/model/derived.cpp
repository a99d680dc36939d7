#include "model/derived.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <set>

#include "base/random.h"

namespace rollmesh::model {
namespace {

// The name of the matrix whose rows a weight of the form `tokens` replaces.
std::string replaced_name(const spec::Model& model, const spec::Weight& weight) {
  return weight.role == spec::Role::head ? spec::head_name(model) : spec::embedding_name(model);
}

Tensor replaced_rows(const spec::Model& model, const spec::Weight& weight) {
  return at::tensor(spec::trainable_tokens(model, weight.role));
}

}  // namespace

Source add_scalar_head(const spec::Model& model, Source source) {
  const std::string score = spec::score_name(model);
  const spec::Shape shape = {1, model.hidden};
  if (!source.shapes.emplace(score, shape).second) return source;
  source.read = [score, shape, read = std::move(source.read)](const std::string& name) {
    return name == score ? at::zeros(shape) : read(name);
  };
  return source;
}

Source draw_adapters(const spec::Model& model, const Source& base, int64_t seed) {
  return pack(
      model,
      [model, base, seed, weights = spec::list_weights(model)](const Stored& stored) -> Tensor {
        const auto [rows, columns] = stored.box;
        const spec::Weight& weight = weights.at(stored.weight);
        const spec::Form form = weight.form;
        if (form == spec::Form::tokens) {
          const auto names = spec::match_checkpoint(spec::base_of(model), base.shapes);
          return base.read(names.at(replaced_name(model, weight)))
              .index_select(0, replaced_rows(model, weight));
        }
        if (form == spec::Form::weight) return base.read(spec::score_name(model)).t();
        Tensor values = at::zeros({rows.size, columns.size});
        if (form == spec::Form::up) return values;
        // The generator takes 32 bits of its seed.
        const auto own_seed =
            static_cast<std::uint32_t>(std::ldexp(uniform({seed, stored.weight, rows.first}), 32));
        const double bound = 1 / std::sqrt(columns.size);
        return values.uniform_(-bound, bound, at::detail::createCPUGenerator(own_seed));
      });
}

Source merge_adapters(const spec::Model& model, const Source& base, const Source& adapters) {
  const spec::Model plain = spec::base_of(model);
  const std::map<std::string, std::string> names = spec::match_checkpoint(plain, base.shapes);
  Source merged;
  std::set<std::string> transposed;
  for (const auto& [name, stored] : names) merged.shapes[name] = base.shapes.at(stored);
  for (const spec::Weight& weight : spec::list_weights(plain)) {
    if (weight.transposed) transposed.insert(weight.parts.front().name);
  }
  std::map<std::string, spec::Weight> replacements;
  for (const spec::Weight& weight : spec::list_weights(model)) {
    if (weight.form == spec::Form::tokens) replacements[replaced_name(model, weight)] = weight;
  }
  merged.read = [=, scale = model.lora_scale](const std::string& name) {
    const std::string own = spec::adapter_prefix + name;
    if (adapters.shapes.contains(own)) return adapters.read(own);
    Tensor weight = base.read(names.at(name)).to(at::kFloat, false, /*copy=*/true);
    if (const auto found = replacements.find(name); found != replacements.end()) {
      const spec::Weight& rows = found->second;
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
