#include "planner/published_runs.h"

#include <algorithm>
#include <cmath>

#include "planner/decoding.h"

namespace rollmesh::planner {
namespace {

constexpr double gib = 1U << 30U;

// Equally, or else each stage takes layers until those so far have had their share of the cost.
std::vector<int64_t> deal_layers(const schema::ModelSpec& model, int64_t pp, bool is_balanced) {
  std::vector<int64_t> layers(pp);
  const double head = real(model.vocabulary) /
                      real((4 * model.query_width()) + model.mlp_in_width() + model.intermediate);
  const double each = (real(model.layers()) + head) / real(pp);
  for (int64_t stage = 0, dealt = 0; stage < pp; dealt += layers[stage++]) {
    const int64_t end = std::max(dealt + 1, static_cast<int64_t>(each * real(stage + 1)) + 1);
    layers[stage] = is_balanced ? std::min(end, model.layers()) - dealt
                                : split_evenly(model.layers(), pp, stage).size;
  }
  return layers;
}

// What a layer keeps for a token's backward pass, and what it keeps if it will be repeated.
std::pair<double, double> count_saved_bytes(const PublishedRun& run, const schema::Shard& shard,
                                            const CostConstants& tuning) {
  const schema::ModelSpec part = schema::narrow(run.model, shard);
  const double stream = real(part.hidden) / (run.style.splits_sequences ? real(run.layout.tp) : 1);
  const double values = (4 * stream) + real(part.qkv_width() + part.query_width() +
                                            part.mlp_in_width() + part.intermediate);
  const double scores = run.style.stores_scores ? 2.5 * real(part.heads * run.tokens) : 0;
  return {((values * tuning.activation_copies) + scores) * run.style.value_bytes,
          stream * run.style.value_bytes};
}

RunPrediction predict_training(const PublishedRun& run, const std::vector<StageGroup>& stages,
                               const CostModel& cost, const DeviceSpec& device) {
  const CostConstants& tuning = cost.tuning();
  const ExecutionStyle& style = run.style;
  const double dp = real(run.layout.dp);
  const double tokens = real(run.micro_batch * run.tokens);
  const double passes = std::ceil(real(run.batch) / (dp * real(run.micro_batch)));
  const auto [passing, finish] =
      cost.train({tokens, tokens * real(run.tokens) / 2, 0, tokens}, passes);

  std::vector<double> peaks;
  for (const auto& [shard, stage, count] : stages) {
    // They keep a tied embedding on the first stage too.
    const bool has_copy = run.model.tied && stage == 0 && !shard.has_embedding;
    const double weights =
        cost.weights(shard) + (has_copy ? real(shard.vocabulary.size * run.model.hidden) : 0);
    const double kept_whole = std::array{1.0, 1.0, 1.0 / 3, 0.0}.at(style.sharding);
    const double state = (tuning.weight_bytes * (kept_whole + ((1 - kept_whole) / dp))) +
                         (tuning.state_bytes / (style.sharding == 0 ? 1 : dp));
    const auto [all, input] = count_saved_bytes(run, shard, tuning);
    // Repeating a small share of a layer frees most of what it keeps.
    const double freed = std::sqrt(style.recomputed);
    const double in_flight = std::min(passes, real(run.layout.pp - stage));
    const double kept = (real(shard.layers.size) * std::lerp(all, input, freed)) +
                        (real(run.model.hidden) * style.value_bytes * tuning.stream_copies);
    const double logits =
        shard.has_head ? real(shard.vocabulary.size) * tuning.kept_logit_bytes : 0;
    const double spare = tuning.spare_gib + (shard.has_head ? tuning.head_spare_gib : 0);
    peaks.push_back((weights * state) + (spare * gib) +
                    (tokens * ((in_flight * kept) + (freed * all) + logits)));
  }
  const double peak = std::ranges::max(peaks);
  const double load = peak / real(device.free_bytes);
  constexpr double ramp = 0.1;
  const double crowding = std::clamp((load - tuning.crowded_share) / ramp, 0.0, 1.0);
  return {(passing + finish) * (1 + (crowding * tuning.crowded_slowdown)),
          tuning.reports_first_stage > 0 ? peaks.front() : peak, load <= 1};
}

RunPrediction predict_generation(const PublishedRun& run, const std::vector<StageGroup>& stages,
                                 const CostModel& cost, const DeviceSpec& device) {
  constexpr double pass_tokens = 8192;
  const double rows = std::ceil(real(run.batch) / real(run.layout.dp));
  const double length = real(run.tokens + run.new_tokens);
  const double usable = real(device.free_bytes) * cost.tuning().cache_memory_share;
  double cache = rows * length;
  double weights = 0;
  double per_token = 0;
  for (const auto& [shard, stage, count] : stages) {
    weights = std::max(weights, cost.weights(shard) * run.style.value_bytes);
    per_token = std::max(per_token,
                         real(2 * shard.layers.size * shard.kv_heads.size * run.model.head_size) *
                             run.style.value_bytes);
  }
  cache = std::clamp((usable - weights) / per_token, length, cache);
  const LengthDistribution lengths(real(run.new_tokens), real(run.new_tokens));
  const double peak = weights + (cache * per_token) +
                      ((cost.tuning().spare_gib + cost.tuning().head_spare_gib) * gib);
  return {decode(cost, {rows, 1, real(run.tokens), cache, pass_tokens}, lengths).seconds, peak,
          peak <= real(device.free_bytes)};
}

}  // namespace

RunPrediction predict_run(const PublishedRun& run, const DeviceSpec& device,
                          const CostConstants& tuning) {
  const schema::CallOptions& layout = run.layout;
  const std::vector<StageGroup> stages =
      list_stages(run.model, layout.pp, layout.tp,
                  deal_layers(run.model, layout.pp, tuning.balances_stages > 0));
  const CostModel cost(run.model, stages, device, tuning,
                       {layout.dp, layout.pp, layout.tp, run.node_size}, run.style);
  return (run.new_tokens > 0 ? predict_generation : predict_training)(run, stages, cost, device);
}

}  // namespace rollmesh::planner
