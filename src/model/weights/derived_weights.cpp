#include "model/weights/derived_weights.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <set>

#include "base/random.h"

namespace rollmesh::model {
namespace {

using schema::ParamKind;

// The name of the base's weight that one of an adapter's weights belongs to.
std::string base_weight_name(const schema::ParamSpec& param) { return param.module() + ".weight"; }

Tensor trainable_ids(const schema::ModelSpec& spec, const schema::ParamSpec& param) {
  return at::tensor(spec.trainable_tokens(param.module()));
}

Tensor init_lora_a(const ParamRegion& region, int64_t seed) {
  const auto [rows, columns] = region.rect;
  // torch's generator uses only 32 bits of its seed.
  const auto own_seed =
      static_cast<std::uint32_t>(std::ldexp(uniform({seed, region.param, rows.first}), 32));
  const double bound = 1 / std::sqrt(columns.size);
  return at::zeros({rows.size, columns.size})
      .uniform_(-bound, bound, at::detail::createCPUGenerator(own_seed));
}

}  // namespace

StateDict add_scalar_head(const schema::ModelSpec& spec, StateDict state_dict) {
  const std::string score = schema::score_name(spec);
  const schema::Shape shape = {1, spec.hidden()};
  if (!state_dict.shapes.emplace(score, shape).second) return state_dict;
  state_dict.read = [score, shape, read = std::move(state_dict.read)](const std::string& name) {
    return name == score ? at::zeros(shape) : read(name);
  };
  return state_dict;
}

StateDict init_adapters(const schema::ModelSpec& spec, const StateDict& base, int64_t seed) {
  return make_state_dict(spec, [spec, base, seed,
                                params = schema::list_params(spec)](const ParamRegion& region) {
    const schema::ParamSpec& param = params.at(region.param);
    if (param.kind == ParamKind::lora_a) return init_lora_a(region, seed);
    if (param.kind == ParamKind::lora_b)
      return at::zeros({region.rect.rows.size, region.rect.columns.size});
    const auto names = schema::match_checkpoint(schema::base_of(spec), base.shapes);
    const Tensor whole = base.read(names.at(base_weight_name(param)));
    return param.kind == ParamKind::token_rows ? whole.index_select(0, trainable_ids(spec, param))
                                               : whole;
  });
}

StateDict merge_adapters(const schema::ModelSpec& spec, const StateDict& base,
                         const StateDict& adapters) {
  const schema::ModelSpec plain = schema::base_of(spec);
  const std::map<std::string, std::string> names = schema::match_checkpoint(plain, base.shapes);
  std::set<std::string> transposed;
  for (const schema::ParamSpec& param : schema::list_params(plain)) {
    for (const schema::ParamPart& part : param.parts) {
      if (param.transposed) transposed.insert(param.stored_name(part));
    }
  }
  std::map<std::string, schema::ParamSpec> token_rows;
  for (const schema::ParamSpec& param : schema::list_params(spec)) {
    if (param.kind == ParamKind::token_rows) token_rows.emplace(base_weight_name(param), param);
  }
  const auto read = [=](const std::string& name) {
    const std::string own = schema::adapter_prefix + name;
    if (adapters.shapes.contains(own)) return adapters.read(own);
    Tensor weight = base.read(names.at(name)).to(at::kFloat, false, /*copy=*/true);
    if (const auto found = token_rows.find(name); found != token_rows.end()) {
      const schema::ParamSpec& rows = found->second;
      return weight.index_copy_(
          0, trainable_ids(spec, rows),
          adapters.read(rows.stored_name(rows.parts.front())).to(at::kCPU, at::kFloat));
    }
    const std::string module = own.substr(0, own.rfind('.'));
    if (!name.ends_with(".weight") || !adapters.shapes.contains(module + ".lora_A.weight"))
      return weight;
    const auto factor = [&](const char* suffix) { return adapters.read(module + suffix).cpu(); };
    (transposed.contains(name) ? weight.t() : weight)
        .addmm_(factor(".lora_B.weight"), factor(".lora_A.weight"), 1, spec.lora.scale);
    return weight;
  };
  return {schema::list_stored_shapes(plain), read};
}

}  // namespace rollmesh::model
