#include "model/blocks/delta_net.h"

#include <cmath>
#include <utility>

#include "model/modules/slices.h"

namespace rollmesh::model {
namespace {

using schema::DeltaNetSpec;

constexpr kernels::ActivationOptions silu_gate = {.gated = true};
constexpr double unit_norm_epsilon = 1e-6;

// Returns the RMS norm that equals scale * x / sqrt(sum(x^2) + epsilon) for rows of `size` values.
kernels::NormLayer make_unit_norm(const kernels::Kernels& kernels, int64_t size, double scale) {
  const Tensor gain = kernels.empty({size}, at::kFloat).fill_(scale / std::sqrt(real(size)));
  return {{{gain}}, {.epsilon = static_cast<float>(unit_norm_epsilon / real(size))}};
}

}  // namespace

DeltaNet::DeltaNet(const schema::BlockKind& spec, const ModuleContext& context)
    : Block(spec, context),
      spec_(std::get<DeltaNetSpec>(spec)),
      key_heads_(spec_.by_key_head(1).units(context.tp).size),
      projection_(spec_.projection_linear(), context),
      gates_(spec_.gates_linear(), context),
      output_(spec_.output_linear(), context),
      norm_(spec_.norm, context),
      unit_norms_{
          make_unit_norm(context.kernels, spec_.key_size, 1 / std::sqrt(real(spec_.key_size))),
          make_unit_norm(context.kernels, spec_.key_size, 1)},
      decay_{context.find_param(spec_.log_rate, schema::ParamKind::tensor),
             context.find_param(spec_.decay_bias, schema::ParamKind::tensor)} {
  const kernels::Parameter weight =
      context.find_param(spec_.convolution, schema::ParamKind::weight);
  Range channels;
  for (std::size_t part = 0; part < convolved_parts; ++part) {
    channels = {channels.end(), key_heads_ * spec_.projection_widths()[part]};
    convolutions_.at(part) = {.value = rows_of(weight.value, channels),
                              .grad = rows_of(weight.grad, channels)};
  }
}

std::vector<Tensor> DeltaNet::split_outputs(const Tensor& x,
                                            const std::vector<int64_t>& widths) const {
  if (spec_.is_grouped) return x.unflatten(1, {key_heads_, -1}).split_with_sizes(widths, 2);
  std::vector<Tensor> parts;
  Range columns;
  for (const int64_t width : widths) {
    columns = {columns.end(), key_heads_ * width};
    parts.push_back(columns_of(x, columns).unflatten(1, {key_heads_, width}));
  }
  return parts;
}

std::vector<Tensor> DeltaNet::split_state(const Tensor& state) const {
  // Autograd does not let the results of `split_with_sizes` be written to.
  std::vector<Tensor> parts;
  int64_t first = 0;
  for (const int64_t width : spec_.state_widths()) {
    parts.push_back(state.narrow(2, first, width));
    first += width;
  }
  return parts;
}

Tensor DeltaNet::by_value_head(const Tensor& x) const {
  return x.view({x.size(0), -1, spec_.value_size});
}

DeltaNet::Convolved DeltaNet::convolve(const std::vector<Tensor>& saved, const Tensor& state,
                                       const kernels::StateMetadata& metadata) const {
  const std::vector<Tensor> inputs =
      split_outputs(saved[DeltaNetSpec::projected], spec_.projection_widths());
  const std::vector<Tensor> histories = split_state(state);
  Convolved convolved;
  for (std::size_t part = 0; part < convolved_parts; ++part)
    convolved.at(part) = kernels().causal_conv(inputs[part], convolutions_.at(part).value,
                                               histories[part], metadata);
  return convolved;
}

kernels::DeltaRuleInputs DeltaNet::make_inputs(const std::vector<Tensor>& saved,
                                               const Convolved& convolved) const {
  const auto normalize = [&](std::size_t part) {
    return kernels().norm(convolved.at(part), unit_norms_.at(part).params,
                          unit_norms_.at(part).options);
  };
  const std::vector<Tensor> logits =
      split_outputs(saved[DeltaNetSpec::gate_logits], spec_.gate_widths());
  return {normalize(0), normalize(1), by_value_head(convolved.back()), logits[0], logits[1]};
}

Tensor DeltaNet::mix(const std::vector<Tensor>& saved, const Tensor& state,
                     const kernels::StateMetadata& metadata) const {
  const kernels::DeltaRuleInputs inputs = make_inputs(saved, convolve(saved, state, metadata));
  return kernels().delta_rule(inputs, decay_, split_state(state).back(), metadata).flatten(1);
}

Tensor DeltaNet::join_with_gate(const std::vector<Tensor>& saved) const {
  const Tensor z = split_outputs(saved[DeltaNetSpec::projected], spec_.projection_widths()).back();
  const Tensor joined = kernels().empty({z.size(0), 2, key_heads_, z.size(2)}, z.scalar_type());
  joined.select(1, 0).copy_(z);
  joined.select(1, 1).copy_(
      norm_.forward(by_value_head(saved[DeltaNetSpec::mixed])).view(z.sizes()));
  return joined.flatten(1);
}

Tensor DeltaNet::forward(const Tensor& x, const Tensor& skip, const ForwardContext& context,
                         BlockActivations& activations) const {
  std::vector<Tensor>& saved = activations.tensors;
  saved[DeltaNetSpec::projected] = projection_.forward(x, context);
  saved[DeltaNetSpec::gate_logits] = gates_.forward(x, context);
  const Tensor& state = activations.state.front();
  if (const PartlyCachedBatch* whole = activations.whole_batch) {
    for (const std::size_t index : {DeltaNetSpec::projected, DeltaNetSpec::gate_logits})
      whole->tensors[index].index_copy_(0, whole->missing_rows,
                                        saved[index].to(whole->tensors[index].scalar_type()));
    saved[DeltaNetSpec::mixed] =
        mix(whole->tensors, state, whole->context.states).index_select(0, whole->missing_rows);
  } else {
    saved[DeltaNetSpec::mixed] = mix(saved, state, context.states);
  }
  return output_.forward(kernels().activate(join_with_gate(saved), silu_gate), context, skip);
}

bool DeltaNet::restore(const ForwardContext& context, BlockActivations& activations) const {
  // Only the segments that others continue, which are the prompts, have a state to write.
  std::vector<kernels::StateSegment> prompts = context.states.segments;
  std::erase_if(prompts, [](const kernels::StateSegment& segment) {
    return segment.slots.to == kernels::no_state;
  });
  if (!prompts.empty())
    std::ignore = mix(activations.tensors, activations.state.front(),
                      kernels().plan_states(std::move(prompts)));
  return true;
}

Tensor DeltaNet::backward(const Tensor& dy, const Tensor& x, const ForwardContext& context,
                          const BlockActivations& activations,
                          const BlockState& state_grads) const {
  const std::vector<Tensor>& saved = activations.tensors;
  const auto empty_like = [&](const Tensor& tensor) {
    return kernels().empty(tensor.sizes(), tensor.scalar_type());
  };
  const Tensor projected_grad = empty_like(saved[DeltaNetSpec::projected]);
  const std::vector<Tensor> part_grads = split_outputs(projected_grad, spec_.projection_widths());
  const Tensor mixed = by_value_head(saved[DeltaNetSpec::mixed]);

  Tensor joined = join_with_gate(saved);
  Tensor grad = output_.backward(dy, kernels().activate(joined, silu_gate), context);
  grad = kernels()
             .activate_backward(grad, std::exchange(joined, {}), silu_gate)
             .unflatten(1, {2, key_heads_, -1});
  part_grads.back().copy_(grad.select(1, 0));
  grad = norm_.backward(by_value_head(grad.select(1, 1)), mixed);

  const Tensor& state = activations.state.front();
  const std::vector<Tensor> states = split_state(state);
  const std::vector<Tensor> later_grads =
      split_state(state_grads.empty() ? empty_like(state).zero_() : state_grads.front());
  const Convolved convolved = convolve(saved, state, context.states);
  const kernels::DeltaRuleInputs grads =
      kernels().delta_rule_backward(std::exchange(grad, {}), mixed, make_inputs(saved, convolved),
                                    decay_, {states.back(), later_grads.back()}, context.states);

  const std::vector<Tensor> inputs =
      split_outputs(saved[DeltaNetSpec::projected], spec_.projection_widths());
  const Convolved rule_grads = {grads.queries, grads.keys, grads.values};
  for (std::size_t part = 0; part < convolved_parts; ++part) {
    grad = rule_grads.at(part).view(inputs[part].sizes());
    if (part < unit_norms_.size()) {
      const auto& [params, options] = unit_norms_.at(part);
      grad = kernels().norm_backward(grad, convolved.at(part), params, options, {});
    }
    kernels().causal_conv_backward(grad, inputs[part], convolutions_.at(part),
                                   {states[part], later_grads[part]}, context.states,
                                   part_grads[part]);
  }

  const Tensor logits_grad = empty_like(saved[DeltaNetSpec::gate_logits]);
  const std::vector<Tensor> gate_grads = split_outputs(logits_grad, spec_.gate_widths());
  gate_grads[0].copy_(grads.beta_logits);
  gate_grads[1].copy_(grads.decay_logits);
  return projection_.backward(projected_grad, x, context)
      .add_(gates_.backward(logits_grad, x, context));
}

}  // namespace rollmesh::model
