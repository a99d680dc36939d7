#include "planner/cost_model.h"

#include <algorithm>
#include <cmath>

namespace rollmesh::planner {
namespace {

// Two limits that are close cost more than either, since neither is steady.
double soft_max(double a, double b) {
  const auto fourth = [](double x) { return x * x * x * x; };
  return std::sqrt(std::sqrt(fourth(a) + fourth(b)));
}

}  // namespace

std::vector<StageGroup> list_stages(const schema::ModelSpec& model, int64_t pp, int64_t tp,
                                    const std::vector<int64_t>& layers) {
  std::vector<StageGroup> all;
  for (int64_t stage = 0; stage < pp; ++stage) {
    schema::Shard shard = schema::find_shard(model, {.pp = pp, .tp = tp}, stage, 0);
    if (!layers.empty()) shard.layers = {0, layers[stage]};
    const bool is_inner = stage > 1 && stage < pp - 1;
    if (is_inner && all.back().shard.layers.size == shard.layers.size) {
      ++all.back().count;
    } else {
      all.push_back({shard, stage});
    }
  }
  return all;
}

// The host launches work ahead of the device, so the slower of the two counts.
struct CostModel::BusyTime {
  double device = 0;
  double host = 0;

  BusyTime operator+(const BusyTime& more) const {
    return {device + more.device, host + more.host};
  }
  BusyTime operator*(double times) const { return {device * times, host * times}; }
  [[nodiscard]] double seconds() const { return soft_max(device, host); }
};

CostModel::CostModel(const schema::ModelSpec& model, const std::vector<StageGroup>& stages,
                     const DeviceSpec& device, const CostConstants& tuning,
                     const CollectiveGroups& rings, const ExecutionStyle& style)
    : model_(model),
      stages_(stages),
      device_(device),
      tuning_(tuning),
      rings_(rings),
      style_(style),
      pp_(stages.back().first + 1),
      hidden_(real(model.hidden)),
      heads_(real(stages.front().shard.heads.size)),
      queries_(heads_ * real(model.head_size)),
      keys_(real(stages.front().shard.kv_heads.size * model.head_size)),
      intermediate_(real(stages.front().shard.intermediate.size)),
      mlp_in_(intermediate_ * (model.gated ? 2 : 1)),
      outputs_(model.scalar_head ? 1 : real(stages.front().shard.vocabulary.size)) {}

double CostModel::traffic(double bytes) const {
  return bytes / (device_.bandwidth * tuning_.memory_share);
}

double CostModel::matmul(double rows, double inputs, double outputs) const {
  const double waste = 1 + (tuning_.matmul_edge * ((1 / rows) + (1 / inputs) + (1 / outputs)));
  const double values = (inputs * outputs) + (rows * (inputs + outputs));
  return soft_max(2 * rows * inputs * outputs * waste / (device_.flops * tuning_.matmul_share),
                  traffic(values * style_.value_bytes));
}

double CostModel::spread(double bytes, const CollectiveGroup& ring) const {
  if (ring.size == 1) return 0;
  const double near = real(ring.per_node);
  const double nodes = real(ceil_div(ring.size, ring.per_node));
  // Each of a node's workers carries a part over the network, on a link of its own.
  return (bytes * (1 - (1 / near)) / (device_.link * tuning_.link_share)) +
         (bytes * (1 - (1 / nodes)) / (near * device_.network * tuning_.network_share)) +
         (std::log2(near) * tuning_.link_latency) + (std::log2(nodes) * tuning_.network_latency);
}

double CostModel::products(double tokens, Direction way) const {
  const double qkv = queries_ + (2 * keys_);
  const double base = matmul(tokens, hidden_, qkv) + matmul(tokens, queries_, hidden_) +
                      matmul(tokens, hidden_, mlp_in_) + matmul(tokens, intermediate_, hidden_);
  if (model_.lora_rank == 0) return way == Direction::forward ? base : 2 * base;
  const double rank = real(model_.lora_rank);
  const double adapters = matmul(tokens, (5 * hidden_) + queries_ + intermediate_, rank) +
                          matmul(tokens, rank, qkv + mlp_in_ + (2 * hidden_));
  return base + (way == Direction::forward ? adapters : 3 * adapters);
}

double CostModel::attention(const PassShape& pass) const {
  // Stored scores are computed for the hidden half of the square too.
  const double pairs = style_.stores_scores ? 2 * pass.pairs : pass.pairs;
  const double arithmetic = 4 * pairs * queries_ / (device_.flops * tuning_.attention_share);
  const double reading =
      2 * pass.cached * keys_ * style_.value_bytes / (device_.bandwidth * tuning_.cache_share);
  return soft_max(arithmetic, reading) +
         (style_.stores_scores ? traffic(pairs * heads_ * tuning_.score_bytes) : 0);
}

CostModel::BusyTime CostModel::layer(const PassShape& pass, Direction way) const {
  const bool is_forward = way == Direction::forward;
  const double tp = real(rings_.tp.size);
  const double widths =
      (4 * hidden_ / (style_.splits_sequences ? tp : 1)) + queries_ + (2 * keys_) + mlp_in_;
  const double pointwise =
      traffic(pass.tokens * widths * style_.value_bytes * tuning_.pointwise_passes) +
      tuning_.layer_seconds;
  const double sums =
      4 * spread(pass.tokens * hidden_ * style_.value_bytes, rings_.tp) * tuning_.tp_exposed;
  const double attention_times = style_.stores_scores ? 2 : 2.5;  // fused, it is computed again
  return {products(pass.tokens, way) + (attention(pass) * (is_forward ? 1 : attention_times)) +
              (pointwise * (is_forward ? 1 : 2)) + sums,
          (tuning_.launch_seconds * (is_forward ? 1 : 2)) +
              (tuning_.launch_sum_seconds * std::log2(tp))};
}

double CostModel::head(double scored, Direction way) const {
  if (scored == 0) return 0;
  const double times = way == Direction::backward && model_.lora_rank == 0 ? 2 : 1;
  return (times * matmul(scored, hidden_, outputs_)) +
         traffic(scored * outputs_ * tuning_.logit_bytes);
}

CostModel::BusyTime CostModel::hand_off(double tokens) const {
  if (pp_ == 1) return {};
  const double bytes = tokens * hidden_ * (style_.has_float32_residual ? 4 : style_.value_bytes) /
                       (style_.splits_sequences ? real(rings_.tp.size) : 1);
  const bool is_far = rings_.stages_are_apart;
  const double seconds = (is_far ? tuning_.network_latency : tuning_.link_latency) +
                         device_.send_seconds(bytes, is_far, tuning_);
  return BusyTime{seconds, tuning_.hand_off_seconds} * real(style_.interleave);
}

double CostModel::beside(double arithmetic, double communication) const {
  return std::max(arithmetic, communication) +
         (tuning_.dp_exposed * std::min(arithmetic, communication));
}

double CostModel::weights(const schema::Shard& shard) const {
  const double layer = hidden_ * ((2 * queries_) + (2 * keys_) + mlp_in_ + intermediate_);
  const double embedding = shard.has_embedding ? real(shard.vocabulary.size) : 0;
  return (real(shard.layers.size) * layer) +
         (hidden_ * (embedding + (shard.has_head && !model_.tied ? outputs_ : 0)));
}

double CostModel::trained_weights(const schema::Shard& shard) const {
  if (model_.lora_rank == 0) return weights(shard);
  return real(shard.layers.size * model_.lora_rank) *
         ((7 * hidden_) + (2 * queries_) + (2 * keys_) + mlp_in_ + intermediate_);
}

PipelineTime CostModel::forward(const PassShape& pass) const {
  const BusyTime one = layer(pass, Direction::forward);
  const BusyTime sending = hand_off(pass.tokens);
  PipelineTime transit;
  for (const auto& [shard, first, count] : stages_) {
    const BusyTime ends =
        sending + BusyTime{shard.has_head ? head(pass.scored, Direction::forward) : 0};
    const double seconds = ((one * real(shard.layers.size)) + ends).seconds();
    transit = {std::max(transit.slowest, seconds), transit.total + (real(count) * seconds)};
  }
  return transit;
}

UpdateTime CostModel::train(const PassShape& pass, double passes) const {
  constexpr double grad_bytes = 4;
  const BusyTime there = layer(pass, Direction::forward);
  const BusyTime back = layer(pass, Direction::backward) + (there * style_.recomputed);
  const BusyTime sending = hand_off(pass.tokens);
  PipelineTime transit;
  double finish = 0;
  for (const auto& [shard, first, count] : stages_) {
    const double layers = real(shard.layers.size);
    const auto go = [&, has_head = shard.has_head](const BusyTime& each, Direction way) {
      return ((each * layers) + sending + BusyTime{has_head ? head(pass.scored, way) : 0})
          .seconds();
    };
    const double trained = trained_weights(shard);
    const double reducing = spread(trained * grad_bytes, rings_.dp);
    const double gathering =
        style_.sharding == 3 ? spread(weights(shard) * style_.value_bytes, rings_.dp) : 0;
    const double backward = go(back, Direction::backward);
    // Logits are reused with the activations, and are never recomputed.
    const double spared =
        shard.has_head ? head(pass.scored, Direction::forward) * std::max(0.0, -style_.recomputed)
                       : 0;
    const double seconds = beside(go(there, Direction::forward) - spared, gathering) +
                           beside(backward, gathering + (style_.sharding >= 2 ? reducing : 0));
    transit = {std::max(transit.slowest, seconds), transit.total + (real(count) * seconds)};

    const double owned = style_.sharding == 0 ? trained : trained / real(rings_.dp.size);
    double ending = traffic(owned * tuning_.optimizer_bytes) + (layers * tuning_.update_seconds);
    if (style_.sharding < 2)
      ending += beside(backward, reducing * (style_.sharding == 0 ? 2 : 1)) - backward;
    if (style_.sharding == 1 || style_.sharding == 2)
      ending += spread(trained * style_.value_bytes, rings_.dp) +
                (layers * real(rings_.dp.size - 1) * tuning_.gather_latency);
    finish = std::max(finish, ending);
  }
  return {transit.seconds(passes, real(style_.interleave)), finish};
}

}  // namespace rollmesh::planner
