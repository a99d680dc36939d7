#include "planner/published_runs.h"

#include <algorithm>
#include <cmath>

#include "planner/decoding.h"

namespace rollmesh::planner {
namespace {

constexpr double gib = 1U << 30U;

// The weights have placeholder names, since the model is only priced and never loaded.
schema::ModelSpec make_dense_model(const DenseSizes& sizes) {
  const schema::StoredLinear linear = {{"linear"}};
  const schema::NormSpec norm = {"norm", sizes.hidden};
  const schema::AttentionSpec attention = {sizes.hidden,    sizes.heads, sizes.kv_heads,
                                           sizes.head_size, linear,      linear};
  const schema::MlpSpec mlp = {sizes.hidden, sizes.intermediate,           linear,
                               linear,       schema::ActivationFunction{}, sizes.is_gated};
  return {std::make_shared<const schema::Architecture>(schema::Architecture{
      .hidden = sizes.hidden,
      .layers = std::vector(sizes.layers, schema::LayerSpec{{{norm, attention}, {norm, mlp}}}),
      .vocabulary = sizes.vocabulary,
      .ties_embedding = sizes.is_tied})};
}

// Assigns layers to pipeline stages as other frameworks do. Without `is_balanced`, the layers are
// split evenly. With it, each stage takes layers until the stages so far have their share of the
// total cost, which includes the head.
std::vector<schema::Shard> list_shards(const PublishedRun& run, bool is_balanced) {
  const DenseSizes& sizes = run.model;
  const int64_t pp = run.shape.pp;
  // The head's cost, in layers.
  const double head =
      real(sizes.vocabulary) /
      real((4 * sizes.heads * sizes.head_size) + ((sizes.is_gated ? 3 : 2) * sizes.intermediate));
  const double each = (real(sizes.layers) + head) / real(pp);
  std::vector<schema::Shard> shards;
  Range layers;
  for (int64_t stage = 0; stage < pp; ++stage) {
    const int64_t end =
        std::max(layers.end() + 1, static_cast<int64_t>(each * real(stage + 1)) + 1);
    layers = is_balanced ? Range{layers.end(), std::min(end, sizes.layers) - layers.end()}
                         : split_evenly(sizes.layers, pp, stage);
    const bool is_last = stage == pp - 1;
    shards.push_back({layers, {0, run.shape.tp}, sizes.is_tied ? is_last : stage == 0, is_last});
  }
  return shards;
}

// Unlike the engine, other frameworks make pp the outermost axis of their ranks. A stage's replicas
// are then neighbours, and the stages are on different nodes as soon as a run has several.
CollectiveGroups find_groups(const PublishedRun& run) {
  CollectiveGroups groups({.dp = run.shape.dp, .tp = run.shape.tp}, run.node_size);
  groups.stages_are_apart = run.shape.workers() > run.node_size;
  return groups;
}

// How many micro-batches' activations a stage keeps at most, if there are enough micro-batches.
double count_in_flight(const PublishedRun& run, int64_t stage) {
  const int64_t pp = run.shape.pp;
  const int64_t chunks = run.style.interleave;
  if (chunks == 1) return real(pp - stage);
  // This is the warm-up of Megatron-LM's interleaved schedule, and the chunk that follows it.
  return real((2 * (pp - stage - 1)) + ((chunks - 1) * pp) + 1) / real(chunks);
}

// The bytes per token that a layer may save for its backward pass.
struct SavedBytes {
  double activations;
  double scores;  // of attention that is not fused
  double input;   // all that full recomputation keeps
};

SavedBytes count_saved_bytes(const PublishedRun& run, const LayerFootprint& layer,
                             const CostConstants& constants) {
  const int64_t hidden = run.model.hidden;
  const double residual = real(hidden) / (run.style.splits_sequences ? real(run.shape.tp) : 1);
  double values = 0;
  double scores = 0;
  for (const schema::BlockFootprint& block : layer) {
    // Autograd saves both sides of every matmul. One side of each has the residual stream's width.
    for (const schema::MatmulShape& matmul : block.matmuls)
      values += residual + real(matmul.inputs + matmul.outputs - hidden);
    if (run.style.stores_scores) scores += 2.5 * real(block.attention_heads * run.tokens);
  }
  const double bytes = run.style.value_bytes;
  return {values * constants.activation_copies * bytes, scores * bytes, residual * bytes};
}

RunPrediction predict_training(const PublishedRun& run, const ShardedModel& model,
                               const CostModel& cost, const DeviceSpec& device) {
  const CostConstants& constants = cost.constants();
  const ExecutionStyle& style = run.style;
  const double dp = real(run.shape.dp);
  const double hidden = real(run.model.hidden);
  const double vocabulary = real(model.head_outputs);
  const double tokens = real(run.micro_batch * run.tokens);
  const double passes = std::ceil(real(run.batch) / (dp * real(run.micro_batch)));
  const auto [passing, finish] =
      cost.train({tokens, tokens * real(run.tokens) / 2, 0, tokens}, passes);
  const auto [activations, scores, input] =
      count_saved_bytes(run, model.layer_kinds.front(), constants);
  const double saved = activations + (style.recomputes_attention ? 0 : scores);

  std::vector<double> peaks;
  for (const StageGroup& stage : model.stages) {
    const schema::Shard& shard = stage.shard;
    // Other frameworks keep a second copy of a tied embedding on the first stage.
    const bool has_copy = run.model.is_tied && stage.first == 0 && !shard.has_embedding;
    const double weights = stage.weights + (has_copy ? vocabulary * hidden : 0);
    // The fraction of the weights' and gradients' bytes that each ZeRO stage leaves unsharded.
    const double unsharded = std::array{1.0, 1.0, 1.0 / 3, 0.0}.at(style.sharding);
    const double bytes_per_weight =
        (constants.weight_bytes * (unsharded + ((1 - unsharded) / dp))) +
        (constants.state_bytes / (style.sharding == 0 ? 1 : dp));
    // Recomputing a small share of a layer frees most of what it saves.
    const double freed = std::sqrt(style.recomputed);
    const double in_flight = std::min(passes, count_in_flight(run, stage.first));
    const double kept = (real(shard.layers.size) * std::lerp(saved, input, freed)) +
                        (hidden * style.value_bytes * constants.stream_copies);
    const double recomputing = (freed * saved) + (style.recomputes_attention ? scores : 0);
    const double logits = shard.has_head ? vocabulary * constants.kept_logit_bytes : 0;
    const double spare = constants.spare_gib + (shard.has_head ? constants.head_spare_gib : 0);
    peaks.push_back((weights * bytes_per_weight) + (spare * gib) +
                    (tokens * ((in_flight * kept) + recomputing + logits)));
  }
  const double peak = std::ranges::max(peaks);
  const double load = peak / real(device.free_bytes);
  constexpr double ramp = 0.1;
  const double crowding = std::clamp((load - constants.crowded_share) / ramp, 0.0, 1.0);
  return {(passing + finish) * (1 + (crowding * constants.crowded_slowdown)),
          constants.reports_first_stage > 0 ? peaks.front() : peak, load <= 1};
}

RunPrediction predict_generation(const PublishedRun& run, const ShardedModel& model,
                                 const CostModel& cost, const DeviceSpec& device) {
  constexpr double pass_tokens = 8192;
  const CostConstants& constants = cost.constants();
  const double rows = std::ceil(real(run.batch) / real(run.shape.dp));
  const double length = real(run.tokens + run.new_tokens);
  int64_t state_width = 0;
  for (const schema::BlockFootprint& block : model.layer_kinds.front())
    state_width += block.state_width;
  double weights = 0;
  double per_token = 0;
  for (const StageGroup& stage : model.stages) {
    weights = std::max(weights, stage.weights * run.style.value_bytes);
    per_token =
        std::max(per_token, real(stage.shard.layers.size * state_width) * run.style.value_bytes);
  }
  const double usable = real(device.free_bytes) * constants.cache_memory_share;
  const double cache = std::clamp((usable - weights) / per_token, length, rows * length);
  const LengthDistribution lengths(real(run.new_tokens), real(run.new_tokens));
  const double peak =
      weights + (cache * per_token) + ((constants.spare_gib + constants.head_spare_gib) * gib);
  return {time_generation(cost, {rows, 1, real(run.tokens), cache, pass_tokens}, lengths).seconds,
          peak, peak <= real(device.free_bytes)};
}

}  // namespace

RunPredictor::RunPredictor(const PublishedRun& run, const DeviceSpec& device)
    : run_(run),
      device_(device),
      even_(make_dense_model(run.model), list_shards(run, false)),
      balanced_(even_.spec, list_shards(run, true)) {
  run_.style.scatters_sends = true;  // as Megatron-LM and DeepSpeed do
}

RunPrediction RunPredictor::predict(const CostConstants& constants) const {
  const ShardedModel& model = constants.balances_stages > 0 ? balanced_ : even_;
  const CostModel cost(model, device_, constants, find_groups(run_), run_.style);
  return (run_.new_tokens > 0 ? predict_generation : predict_training)(run_, model, cost, device_);
}

}  // namespace rollmesh::planner
