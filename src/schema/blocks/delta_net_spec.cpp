#include "schema/blocks/delta_net_spec.h"

#include <numeric>

namespace rollmesh::schema {
namespace {

LinearSpec make_input_linear(const DeltaNetSpec& spec, const StoredLinear& stored,
                             std::vector<int64_t> widths) {
  if (spec.is_grouped) widths = {std::reduce(widths.begin(), widths.end())};
  std::vector<SplitDim> sections;
  for (const int64_t width : widths) sections.push_back(spec.by_key_head(width));
  return LinearSpec::column_parallel(stored, spec.hidden, std::move(sections));
}

}  // namespace

std::vector<int64_t> DeltaNetSpec::state_widths() const {
  const int64_t values = group() * value_size;
  return {(taps - 1) * key_size, (taps - 1) * key_size, (taps - 1) * values, key_size * values};
}

LinearSpec DeltaNetSpec::projection_linear() const {
  return make_input_linear(*this, projection, projection_widths());
}

LinearSpec DeltaNetSpec::gates_linear() const {
  return make_input_linear(*this, gates, gate_widths());
}

std::vector<ParamSpec> DeltaNetSpec::params(ParamSite site) const {
  std::vector<ParamSpec> all = norm.params(site);
  for (const std::string& name : {log_rate, decay_bias}) {
    all.push_back(vector_param(name, value_heads, site));
    all.back().tp_split = SplitOutputs{{by_key_head(group())}};
  }
  const int64_t channels = (2 * key_heads * key_size) + (value_heads * value_size);
  const SplitOutputs split = {
      {by_key_head(key_size), by_key_head(key_size), by_key_head(group() * value_size)}};
  all.push_back({.parts = {{convolution, {0, channels}}},
                 .shape = {channels, taps},
                 .site = site,
                 .tp_split = split,
                 .keeps_float32 = true,
                 .is_depthwise = true});
  return all;
}

std::optional<StateSpec> DeltaNetSpec::state() const {
  const std::vector<int64_t> widths = state_widths();
  return StateSpec{.heads = by_key_head(std::reduce(widths.begin(), widths.end())),
                   .is_per_sequence = true};
}

BlockFootprint DeltaNetSpec::footprint(Coordinate tp) const {
  const int64_t keys = by_key_head(key_size).values(tp).size;
  const int64_t values = by_key_head(group() * value_size).values(tp).size;
  const int64_t projected_width = 2 * (keys + values);
  // The backward pass repeats the convolution and the norms. It holds their results and several
  // gradients at once.
  const int64_t temporaries = ((7 * keys) + (6 * values)) / 2;
  return {.activations = {{projected_width},
                          {gates_linear().shape(tp).outputs},
                          {.width = values, .is_float32 = true}},
          .pointwise_width = 2 * projected_width,
          .temporary_width = temporaries,
          .recurrence_width = key_size * values};
}

}  // namespace rollmesh::schema
