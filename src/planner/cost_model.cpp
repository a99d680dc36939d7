#include "planner/cost_model.h"

#include <algorithm>
#include <cmath>

#include "planner/problem.h"

namespace rollmesh::planner {
namespace {

// A smooth maximum (the 4-norm) of the times that two limits allow, such as FLOPS and memory
// bandwidth. Work that is close to both limits takes longer than either alone predicts.
double smooth_max(double a, double b) {
  const auto fourth = [](double x) { return x * x * x * x; };
  return std::sqrt(std::sqrt(fourth(a) + fourth(b)));
}

// Under ep, a layer takes as long as the replica whose experts get the most rows. This is that
// replica's share of the rows, relative to an even one.
constexpr double busiest_replica_load = 1.2;

// `CostConstants::layer_seconds` is the fixed cost of about this many kernels.
constexpr double kernels_per_layer = 10;

// AdamW reads and writes a gradient, a master weight and two moments, and writes a bfloat16 weight.
constexpr double host_optimizer_bytes = 34;

}  // namespace

double chosen_fraction(const schema::BlockFootprint& block, double tokens) {
  return 1 - std::pow(1 - (real(block.active_experts) / real(block.experts)), tokens);
}

// Seconds on the device and on the host. The host launches kernels ahead of the device, so the
// slower of the two decides.
struct CostModel::BusyTime {
  double device = 0;
  double host = 0;

  BusyTime operator+(const BusyTime& more) const {
    return {device + more.device, host + more.host};
  }
  BusyTime operator*(double times) const { return {device * times, host * times}; }
  [[nodiscard]] double seconds() const { return smooth_max(device, host); }
};

double CostModel::memory_traffic(double bytes) const {
  return bytes / (device_.bandwidth * constants_.memory_share);
}

double CostModel::matmul(double rows, double inputs, double outputs, Quantization format,
                         Direction direction) const {
  const double waste = 1 + (constants_.matmul_edge * ((1 / rows) + (1 / inputs) + (1 / outputs)));
  const double bytes = (inputs * outputs * weight_bytes(format, style_.value_bytes)) +
                       (rows * (inputs + outputs) * style_.value_bytes);
  // The backward pass multiplies by dequantised weights.
  const double flops = device_.flops * constants_.matmul_share *
                       (direction == Direction::forward ? device_.speedup(format) : 1);
  return smooth_max(2 * rows * inputs * outputs * waste / flops, memory_traffic(bytes));
}

double CostModel::collective(double bytes, const CollectiveGroup& group) const {
  if (group.size == 1) return 0;
  const double per_node = real(group.per_node);
  const double nodes = real(ceil_div(group.size, group.per_node));
  // Each of a node's workers carries a part over the network, on a link of its own. A ring moves
  // small chunks along all its hops at once, so only the slower kind of hop counts.
  return std::max(
             bytes * (1 - (1 / per_node)) / (device_.link * constants_.link_share),
             bytes * (1 - (1 / nodes)) / (per_node * device_.network * constants_.network_share)) +
         (std::log2(per_node) * constants_.link_latency) +
         (std::log2(nodes) * constants_.network_latency);
}

double CostModel::tp_sum(double bytes) const {
  // An all-reduce is a reduce-scatter and an all-gather.
  if (device_.sum_link == 0) return 2 * collective(bytes, groups_.tp);
  return (2 * collective(0, groups_.tp)) + (real(groups_.tp.size - 1) * bytes / device_.sum_link);
}

double CostModel::fixed_seconds(const LayerFootprint& layer) const {
  if (!model_.spec.has_lora()) return constants_.layer_seconds;
  // LoRA adds a product by all of a fused layer's A factors, and one by each module's B.
  int64_t products = 0;
  for (const schema::BlockFootprint& block : layer) {
    for (const schema::MatmulShape& matmul : block.matmuls)
      products += matmul.modules > 0 ? 1 + matmul.modules : 0;
  }
  return constants_.layer_seconds * (1 + (real(products) / kernels_per_layer));
}

double CostModel::launch_seconds() const {
  // Under ep, decoding uses no graphs, so it launches each kernel as training does.
  return std::max(constants_.launch_seconds,
                  groups_.ep.size > 1 ? device_.training.launch_seconds : 0);
}

double CostModel::all_to_all(double bytes, const CollectiveGroup& group) const {
  const double each = bytes / real(group.size);
  const double far = real(group.size - group.per_node);
  return (each * real(group.per_node - 1) / (device_.link * constants_.link_share)) +
         (each * far / (device_.network * constants_.network_share)) +
         (std::log2(real(group.size)) *
          (far > 0 ? constants_.network_latency : constants_.link_latency));
}

double CostModel::over_replicas(double weights, double experts, double bytes) const {
  if (groups_.ep.size == 1) return collective(weights * bytes, groups_.dp);
  return collective((weights - experts) * bytes, groups_.dp) +
         collective(experts * bytes, groups_.expert_dp);
}

double CostModel::expert_matmuls(const schema::BlockFootprint& block, double tokens,
                                 Direction direction) const {
  const int64_t ep = groups_.ep.size;
  // Only the chosen experts' weights are read, which are few in a small decoding batch.
  const double chosen = chosen_fraction(block, tokens * real(ep));
  const double rows = tokens * real(ep * block.active_experts) / (chosen * real(block.experts)) *
                      (ep > 1 ? busiest_replica_load : 1);
  const schema::LoraSpec& lora = model_.spec.lora;
  const bool is_forward = direction == Direction::forward;
  double seconds = 0;
  for (const schema::MatmulShape& shape : block.expert_matmuls) {
    const double inputs = real(shape.inputs);
    const double outputs = real(shape.outputs);
    double products = is_forward || lora.rank > 0 ? 1 : 2;
    // Under ep, the backward pass repeats the first product.
    if (!is_forward && ep > 1 && &shape == block.expert_matmuls.data()) ++products;
    seconds += products * matmul(rows, inputs, outputs, model_.spec.quantization, direction);
    if (lora.rank == 0 || !lora.adapts_experts) continue;
    seconds += (is_forward ? 1 : 3) *
               (matmul(rows, inputs, real(lora.rank)) + matmul(rows, real(lora.rank), outputs));
  }
  return seconds * chosen * real(ceil_div(block.experts, ep));
}

double CostModel::expert_exchanges(const schema::BlockFootprint& block, const PassShape& pass,
                                   Direction direction) const {
  const double ep = real(groups_.ep.size);
  if (ep == 1) return 0;
  const double batch_bytes = pass.tokens * real(model_.spec.hidden()) * style_.residual_bytes();
  const double routed_bytes = batch_bytes * real(block.active_experts);
  const double gathered_values = ep * routed_bytes / style_.residual_bytes();
  // The backward pass sends gradients along with the rows. In both passes the host waits for the
  // routing, so its launches overlap with nothing.
  const double routed = ((direction == Direction::forward ? 2 : 3) *
                         all_to_all(routed_bytes * busiest_replica_load, groups_.ep)) +
                        launch_seconds();
  if (!device_.has_graphs || pass.cached == 0) return routed;
  // A small decoding step sends every row to every replica instead, so that it fits in a graph.
  const double gathered =
      all_to_all(ep * batch_bytes, groups_.ep) + all_to_all(ep * routed_bytes, groups_.ep);
  if (style_.is_optimistic) return std::min(routed, gathered);
  return gathered_values <= real(schema::max_gathered_values) ? gathered : routed;
}

double CostModel::layer_matmuls(const LayerFootprint& layer, double tokens,
                                Direction direction) const {
  double base = 0;
  double adapter_inputs = 0;
  double adapter_outputs = 0;
  for (const schema::BlockFootprint& block : layer) {
    for (const auto& [inputs, outputs, modules] : block.matmuls) {
      base += matmul(tokens, real(inputs), real(outputs), model_.spec.quantization, direction);
      if (modules == 0) continue;  // LoRA does not adapt a router
      adapter_inputs += real(modules * inputs);
      adapter_outputs += real(outputs);
    }
  }
  if (!model_.spec.has_lora()) return direction == Direction::forward ? base : 2 * base;
  // In the backward pass, the frozen base needs only the gradient of its input. The adapters need
  // both gradients, and also repeat their multiplication by A.
  const double rank = real(model_.spec.lora.rank);
  const double adapters =
      matmul(tokens, adapter_inputs, rank) + matmul(tokens, rank, adapter_outputs);
  return base + (direction == Direction::forward ? adapters : 3 * adapters);
}

double CostModel::attention(const schema::BlockFootprint& block, const PassShape& pass) const {
  if (block.attention_heads == 0) return 0;
  // Unfused attention computes the masked half of the scores too.
  const double pairs = style_.stores_scores ? 2 * pass.pairs : pass.pairs;
  const double arithmetic =
      4 * pairs * real(block.attention_width) / (device_.flops * constants_.attention_share);
  const double reading = pass.cached * real(block.state_width + block.shared_state_width) *
                         style_.value_bytes / (device_.bandwidth * constants_.cache_share);
  const double score_bytes =
      style_.stores_scores ? pairs * real(block.attention_heads) * constants_.score_bytes : 0;
  // A CPU's thread takes a shared prompt's keys, which are bound by arithmetic, and a sample's own,
  // which are bound by memory, one after the other.
  return (device_.threads > 0 ? arithmetic + reading : smooth_max(arithmetic, reading)) +
         memory_traffic(score_bytes);
}

double CostModel::key_exchange(const schema::BlockFootprint& block, const PassShape& pass,
                               Direction direction) const {
  if (groups_.cp.size == 1 || block.state_width == 0) return 0;
  const double bytes = direction == Direction::forward ? style_.value_bytes : sizeof(float);
  return all_to_all(real(groups_.cp.size * block.state_width) * pass.tokens * bytes, groups_.cp);
}

double CostModel::optimizer_step(double weights) const {
  if (!style_.offloads_optimizer) return memory_traffic(weights * constants_.optimizer_bytes);
  // The gradients come down and the weights go up while the host's cores work.
  return weights * std::max(host_optimizer_bytes / device_.host_bandwidth,
                            (sizeof(float) + style_.value_bytes) / device_.host_link);
}

double CostModel::recurrence(const schema::BlockFootprint& block, const PassShape& pass) const {
  // A token takes four multiply-adds for each value of the state. They are not matmuls, so a GPU
  // (the device that has graphs) does them without its tensor cores, about 16 times more slowly.
  const double flops = device_.flops * constants_.attention_share / (device_.has_graphs ? 16 : 1);
  const double values = real(block.recurrence_width);
  return smooth_max(8 * pass.tokens * values / flops,
                    memory_traffic(2 * pass.resumed * values * sizeof(float)));
}

CostModel::BusyTime CostModel::layer(const LayerFootprint& layer, const PassShape& pass,
                                     Direction direction) const {
  const bool is_forward = direction == Direction::forward;
  const double tp = real(groups_.tp.size);
  const double hidden = real(model_.spec.hidden());
  const double blocks = real(std::ssize(layer));
  // Each block's norm and residual connection go over the residual stream once each.
  double widths = 2 * blocks * hidden / (style_.splits_sequences ? tp : 1);
  double attending = 0;
  double recurring = 0;
  double exchanging = 0;  // and the routed experts' own time
  for (const schema::BlockFootprint& block : layer) {
    widths += real(block.pointwise_width);
    attending += attention(block, pass);
    exchanging += key_exchange(block, pass, direction);
    // A recurrence's backward pass sweeps over the tokens four times.
    recurring += recurrence(block, pass) * (is_forward ? 1 : 4);
    if (block.experts > 0)
      exchanging +=
          expert_matmuls(block, pass.tokens, direction) + expert_exchanges(block, pass, direction);
  }
  const double pointwise =
      memory_traffic(pass.tokens * widths * style_.value_bytes * constants_.pointwise_passes) +
      fixed_seconds(layer);
  // Each block ends in an all-reduce.
  const double all_reduces =
      blocks * tp_sum(pass.tokens * hidden * style_.residual_bytes()) * constants_.tp_exposed;
  // Fused attention computes its scores again in the backward pass.
  const double attention_backward =
      (style_.stores_scores ? 2 : 2.5) + (style_.recomputes_attention ? 1 : 0);
  return {
      layer_matmuls(layer, pass.tokens, direction) +
          (attending * (is_forward ? 1 : attention_backward)) + recurring + exchanging +
          (pointwise * (is_forward ? 1 : 2)) + all_reduces,
      (launch_seconds() * (is_forward ? 1 : 2)) + (constants_.launch_sum_seconds * std::log2(tp))};
}

std::vector<CostModel::BusyTime> CostModel::layer_kinds(const PassShape& pass,
                                                        Direction direction) const {
  std::vector<BusyTime> times;
  for (const LayerFootprint& kind : model_.layer_kinds)
    times.push_back(layer(kind, pass, direction));
  return times;
}

CostModel::BusyTime CostModel::stage_layers(const StageGroup& stage,
                                            const std::vector<BusyTime>& kinds) {
  BusyTime total;
  for (std::size_t kind = 0; kind < kinds.size(); ++kind)
    total = total + (kinds[kind] * real(stage.layer_counts[kind]));
  return total;
}

double CostModel::head(double scored, Direction direction) const {
  if (scored == 0) return 0;
  const double outputs = real(model_.head_outputs);
  const double times = direction == Direction::backward && !model_.spec.has_lora() ? 2 : 1;
  const bool has_teacher = direction == Direction::forward && style_.teacher_hidden > 0;
  const double teacher =
      has_teacher ? matmul(scored, style_.teacher_hidden, outputs, style_.teacher_head_format) : 0;
  return (times * matmul(scored, real(model_.spec.hidden()), outputs, head_format(model_.spec),
                         direction)) +
         teacher + memory_traffic(scored * outputs * constants_.logit_bytes);
}

CostModel::BusyTime CostModel::send_to_next_stage(double tokens) const {
  if (pp() == 1) return {};
  const double whole = tokens * real(model_.spec.hidden()) * style_.residual_bytes();
  const bool is_scattered = style_.scatters_sends && !style_.splits_sequences;
  const double bytes =
      whole / (is_scattered || style_.splits_sequences ? real(groups_.tp.size) : 1);
  const bool is_far = groups_.stages_are_apart;
  const double seconds = (is_far ? constants_.network_latency : constants_.link_latency) +
                         device_.send_seconds(bytes, is_far, constants_) +
                         (is_scattered ? collective(whole, groups_.tp) : 0);
  return BusyTime{seconds, constants_.hand_off_seconds} * real(style_.interleave);
}

void CostModel::add_stages(PipelineTime& time, const StageGroup& stage, double seconds) const {
  time.slowest = std::max(time.slowest, seconds);
  time.total += real(stage.count) * seconds;
  time.bubble = style_.is_optimistic ? 0 : (time.total - time.slowest) / real(style_.interleave);
}

double CostModel::overlapped(double arithmetic, double communication) const {
  return std::max(arithmetic, communication) +
         (constants_.dp_exposed * std::min(arithmetic, communication));
}

PipelineTime CostModel::forward(const PassShape& pass) const {
  const std::vector<BusyTime> kinds = layer_kinds(pass, Direction::forward);
  const BusyTime sending = send_to_next_stage(pass.tokens);
  PipelineTime time;
  for (const StageGroup& stage : model_.stages) {
    const BusyTime ends =
        sending + BusyTime{stage.shard.has_head ? head(pass.scored, Direction::forward) : 0};
    add_stages(time, stage, (stage_layers(stage, kinds) + ends).seconds());
  }
  return time;
}

UpdateTime CostModel::train(const PassShape& pass, double passes) const {
  constexpr double grad_bytes = 4;
  const std::vector<BusyTime> forward_kinds = layer_kinds(pass, Direction::forward);
  const std::vector<BusyTime> backward_kinds = layer_kinds(pass, Direction::backward);
  const BusyTime sending = send_to_next_stage(pass.tokens);
  PipelineTime time;
  double finish = 0;
  for (const StageGroup& stage : model_.stages) {
    const auto heading = [&](Direction direction) {
      return BusyTime{stage.shard.has_head ? head(pass.scored, direction) : 0};
    };
    // Logits are reused along with the activations, and are never recomputed.
    const BusyTime forward_layers = stage_layers(stage, forward_kinds);
    const double forward =
        (((forward_layers + heading(Direction::forward)) * (1 - style_.reused)) + sending)
            .seconds();
    const double backward =
        (stage_layers(stage, backward_kinds) + (forward_layers * style_.recomputed) +
         heading(Direction::backward) + sending)
            .seconds();
    const double trained = stage.trained_weights;
    const double experts = stage.trained_expert_weights;
    const double reducing = over_replicas(trained, experts, grad_bytes);
    const double gathering =
        style_.sharding == 3
            ? over_replicas(stage.weights, stage.expert_weights, style_.value_bytes)
            : 0;
    const double moving_inputs = style_.offloads_activations
                                     ? pass.tokens *
                                           real(stage.shard.layers.size * model_.spec.hidden()) *
                                           style_.residual_bytes() / device_.host_link
                                     : 0;
    // The host reads each downloaded gradient, and reads and writes its sum.
    const double moving_grads =
        style_.offloads_optimizer ? trained / real(groups_.dp.size) * grad_bytes *
                                        std::max(1 / device_.host_link, 3 / device_.host_bandwidth)
                                  : 0;
    const double seconds =
        overlapped(forward, gathering + moving_inputs) +
        overlapped(backward, gathering + moving_inputs +
                                 (style_.sharding >= 2 ? reducing + moving_grads : 0));
    add_stages(time, stage, seconds);

    const double layers = real(stage.shard.layers.size);
    const double owned = style_.sharding == 0 ? trained
                                              : (trained + (experts * real(groups_.ep.size - 1))) /
                                                    real(groups_.dp.size);
    double ending = optimizer_step(owned) + (layers * constants_.update_seconds);
    if (style_.sharding < 2) {
      // The gradients are reduced during the last backward pass.
      const double summing = reducing * (style_.sharding == 0 ? 2 : 1);
      ending += style_.is_optimistic ? summing * std::min(1.0, constants_.dp_exposed)
                                     : overlapped(backward, summing) - backward;
    }
    if (style_.sharding == 1 || style_.sharding == 2)
      ending += over_replicas(trained, experts, style_.value_bytes) +
                (layers * real(groups_.dp.size - 1) * constants_.gather_latency);
    finish = std::max(finish, ending);
  }
  return {time.seconds(passes), finish};
}

}  // namespace rollmesh::planner
