#include "planner/durations.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "schema/parallel/reshard_plan.h"

namespace rollmesh::planner {
namespace {

constexpr double bytes_per_token = 20;           // the size of a token's fields in a sent group
constexpr double transformers_efficiency = 0.5;  // transformers' speed relative to the engine's

// Returns the shape of one pass over a group with mean lengths.
PassShape describe_group(const Workload& workload) {
  const double prompt = workload.mean_prompt_tokens;
  // A completion's last token is scored but not fed to the model.
  const double fed = workload.mean_completion_tokens - 1;
  const double samples = real(workload.samples);
  return {prompt + (samples * fed), (prompt * prompt / 2) + (samples * fed * (prompt + (fed / 2))),
          0, samples * (fed + 1)};
}

// The tokens of a prompt and one sample, or a pair, of mean lengths.
double count_mean_input(const Workload& workload) {
  return workload.mean_prompt_tokens +
         ((workload.has_pairs ? 2 : 1) * (workload.mean_completion_tokens - 1));
}

// The width of the range over which the groups' tokens are taken to be spread. It is 0 if all have
// the longest lengths.
double find_group_spread(const Workload& workload) {
  const double mean = describe_group(workload).tokens;
  return std::clamp(2 * (real(workload.packed_tokens(workload.samples)) - mean), 0.0, mean);
}

// Returns the work of the busiest replica, relative to that of `rows / dp` groups rounded up. Each
// group goes to the replica that has the fewest tokens so far. The last one therefore starts at the
// lowest load, and the other replicas end anywhere within it.
double find_imbalance(const Workload& workload, int64_t rows, int64_t dp) {
  const double replicas = real(std::min(dp, rows));
  const double spread = find_group_spread(workload) / describe_group(workload).tokens;
  const double most = (real(rows) / replicas) + (spread * (replicas - 1) / (2 * replicas));
  return std::max(1.0, most / real(ceil_div(rows, dp)));
}

// Returns how many times longer a pipeline takes than if its micro-batches all had the size of
// `pass`. The stages work on neighbouring micro-batches, and all wait for the largest of those.
double find_stalls(const Workload& workload, const PlacedCall& placed, const PassShape& pass) {
  const double tokens = pass.tokens * real(placed.shape.cp);
  const double parts = describe_group(workload).tokens / tokens;
  // A micro-batch of whole groups falls short of its limit by up to one of them.
  double width = find_group_spread(workload);
  if (parts > 1) {
    // A part of a group falls short by up to one sample, but the last part can have any size.
    const double budget = real(placed.shape.cp * placed.options.micro_batch_tokens);
    const double sample = width / real(workload.samples);
    width = std::sqrt((((parts - 1) * sample * sample) + (budget * budget)) / parts);
  }
  return 1 + (expect_excess(std::min(width, 2 * tokens), real(placed.shape.pp)) / tokens);
}

// The tokens of a step whose activations a trainer takes from the sampler.
double count_cached_tokens(const PlacedCall& trainer, const Workload& workload) {
  return std::min(real(trainer.options.reuse_tokens),
                  real(workload.rows) * describe_group(workload).tokens);
}

// Returns the seconds to copy that many tokens' activations into the cache, or out of it.
double time_cache_copies(const PlacedCall& trainer, double tokens) {
  const DeviceSpec& device = trainer.device();
  return 2 * tokens * real(trainer.max_over_stages(&MemoryModel::reused)) /
         (device.bandwidth * device.training.memory_share);
}

CostModel make_cost_model(const PlacedCall& placed, const Workload& workload, bool is_optimistic) {
  const schema::CallOptions& options = placed.options;
  const double tokens = real(workload.rows) * describe_group(workload).tokens;
  const double reused = count_cached_tokens(placed, workload) /
                        (tokens * real(workload.updates * workload.iterations));
  const DeviceSpec& device = placed.device();
  // All chunks of a sequence but the last run forward twice.
  const double budget = real(placed.shape.cp * options.micro_batch_tokens);
  const double repeated =
      placed.cuts_sequences ? std::max(0.0, 1 - (budget / count_mean_input(workload))) : 0;
  const ExecutionStyle style = {
      .value_bytes = workload.value_bytes(),
      .recomputed = repeated + (options.recompute ? 1 : 0),
      .sharding = 1 + (options.shard_gradients ? 1 : 0) + (options.shard_weights ? 1 : 0),
      .has_float32_residual = true,
      .reused = reused,
      .teacher_hidden = placed.call->kind == CallKind::train ? real(workload.teacher_hidden) : 0,
      .teacher_head_format = workload.teacher_head_format,
      .offloads_optimizer = options.offload_optimizer,
      .offloads_activations = options.offload_activations,
      .is_optimistic = is_optimistic};
  return {placed.layout.divided->sharded,
          device,
          placed.call->kind == CallKind::generate ? device.generation : device.training,
          {placed.shape, placed.worker_set().per_node},
          style};
}

// Packs `groups` into a call's micro-batches, as `train::Packer` does. Returns one worker's part of
// the mean micro-batch, and the number of micro-batches. With `is_optimistic`, no smaller
// micro-batch gives a lower number.
std::pair<PassShape, double> pack(const Workload& workload, double groups, const PlacedCall& placed,
                                  bool is_optimistic) {
  const double max_tokens = real(placed.shape.cp * placed.options.micro_batch_tokens);
  const PassShape group = describe_group(workload);
  const double fed = std::max(1.0, workload.mean_completion_tokens - 1);
  double passes = std::ceil(groups / std::max(1.0, std::floor(max_tokens / group.tokens)));
  const bool splits_groups = group.tokens > max_tokens && !workload.has_pairs;
  if (count_mean_input(workload) > max_tokens || (splits_groups && is_optimistic)) {
    passes = groups * std::ceil(group.tokens / max_tokens);
  } else if (splits_groups) {
    passes = groups *
             std::ceil(real(workload.samples) /
                       std::max(1.0, std::floor((max_tokens - workload.mean_prompt_tokens) / fed)));
  }
  const double share = groups / (passes * real(placed.shape.cp));
  return {{group.tokens * share, group.pairs * share, 0, group.scored * share}, passes};
}

void measure_work(const Problem& problem, const PlacedCall& placed,
                  const LengthDistribution& lengths, bool is_optimistic, CallDurations& durations) {
  const Workload workload = problem.workload_of(*placed.call);
  const schema::CallOptions& options = placed.options;
  const DeviceSpec& device = placed.device();
  const double rows = real(ceil_div(workload.rows, placed.shape.dp));
  if (placed.call->classifier_params > 0) {
    const double tokens = rows * real(workload.samples) *
                          (workload.mean_prompt_tokens + workload.mean_completion_tokens);
    durations.passes = 2 * real(placed.call->classifier_params) * tokens /
                       (device.flops * device.training.matmul_share * transformers_efficiency);
    return;
  }
  const CostModel cost = make_cost_model(placed, workload, is_optimistic);
  if (placed.call->kind == CallKind::generate) {
    DecodeBatch batch = {rows,
                         real(workload.samples),
                         workload.mean_prompt_tokens,
                         real(options.cache_tokens),
                         real(options.micro_batch_tokens),
                         real(std::min(placed.shape.dp, workload.rows)),
                         device.samples_per_prompt_read};
    if (options.state_slots > 0) {
      batch.max_sequences =
          real(schema::running_state_slots(options.state_slots) * workload.samples) /
          real(schema::group_state_slots(workload.samples));
    }
    durations.generation = time_generation(cost, batch, lengths);
    return;
  }
  const bool is_local = placed.worker_set().node >= 0;
  durations.fetch =
      (rows * (is_local ? device.training.link_latency : device.training.network_latency)) +
      device.send_seconds(rows * describe_group(workload).tokens * bytes_per_token, !is_local,
                          device.training);
  if (placed.call->kind == CallKind::score) {
    // Groups share a pass only if they arrive together. At worst each is a command of its own,
    // after which the pipeline drains.
    auto [pass, passes] = pack(workload, 1, placed, is_optimistic);
    if (placed.call->name == schema::call_names::teacher)
      pass.scored = 0;  // the trainer has its head
    durations.passes = rows * cost.forward(pass).seconds(passes) *
                       find_imbalance(workload, workload.rows, placed.shape.dp);
    return;
  }
  const int64_t updates = std::min(workload.updates, workload.rows);
  const int64_t update_rows = ceil_div(workload.rows, updates);
  const auto [pass, passes] =
      pack(workload, real(ceil_div(update_rows, placed.shape.dp)), placed, is_optimistic);
  const UpdateTime update = cost.train(pass, passes);
  const double all_updates = real(updates * workload.iterations);
  durations.passes = all_updates * update.passes *
                     find_imbalance(workload, update_rows, placed.shape.dp) *
                     (is_optimistic || passes == 1 ? 1 : find_stalls(workload, placed, pass));
  durations.finish = all_updates * update.finish;
  if (const double cached = count_cached_tokens(placed, workload); cached > 0 && !is_optimistic) {
    durations.passes += time_cache_copies(placed, cached);
    // `train::spot_check` computes two windows of one sample again, in one stage after the other.
    const double window = std::max(16.0, real(update_rows) * describe_group(workload).tokens / 128);
    durations.finish += cost.forward({.tokens = 2 * window, .scored = window}).total;
  }
  // On kernels that are not batch-invariant, the trainer computes the old log-probabilities of the
  // later updates' samples before the first update.
  if (problem.generates() && !device.is_exact) {
    durations.old_log_probs = cost.forward(pass).seconds(passes);
    durations.passes += real(updates - 1) * durations.old_log_probs;
  }
  // A balancing loss takes one more forward pass, and no pass can start before the whole batch is
  // there.
  if (workload.has_balancing_loss) {
    durations.finish +=
        std::exchange(durations.passes, 0) + (all_updates * cost.forward(pass).seconds(passes));
  }
}

// The bytes that a worker copies locally, exchanges within its node, and exchanges with other
// nodes.
struct Traffic {
  double own = 0;
  double intra_node = 0;
  double inter_node = 0;

  [[nodiscard]] double seconds(const DeviceSpec& device) const {
    const CostConstants& constants = device.training;
    return (2 * own / (device.bandwidth * constants.memory_share)) +
           device.send_seconds(intra_node, false, constants) +
           device.send_seconds(inter_node, true, constants);
  }
};

// Estimates the seconds to give each of the reader's workers `bytes` of the trainer's weights, from
// the fractions that are already on the worker and on its node.
double estimate_resharding(const PlacedCall& reader, const PlacedCall& weight_source,
                           double bytes) {
  const WorkerSet& from = weight_source.worker_set();
  const WorkerSet& to = reader.worker_set();
  const schema::MeshShape& shape = weight_source.shape;
  const double parts =
      real(weight_source.options.shard_weights ? shape.workers() : shape.pp * shape.tp * shape.ep);
  const bool is_within = to.count_shared(from) == to.size();
  const double own = is_within ? 1 / parts : 0;
  double on_node = is_within ? std::min(1.0, real(from.per_node) / parts) : 0;
  if (from.node >= 0 && from.node == to.node) on_node = 1;
  // With fewer senders than receivers, each sender serves several receivers in turn.
  const double fan_out = std::max(1.0, real(to.size()) / real(from.size()));
  return Traffic{bytes * own, bytes * (on_node - own) * fan_out, bytes * (1 - on_node) * fan_out}
      .seconds(to.device);
}

double time_reshard_plan(const Problem& problem, const PlacedCall& reader,
                         const PlacedCall& weight_source) {
  std::vector<std::string> hosts;
  for (const NodeGroup& nodes : problem.cluster) {
    for (int64_t node = 0; node < nodes.count; ++node)
      hosts.insert(hosts.end(), nodes.size, std::to_string(hosts.size()));
  }
  std::vector<Traffic> sent(hosts.size());
  std::vector<Traffic> received(hosts.size());
  for (const auto& [sender, receiver, messages] : schema::plan_reshard(
           reader.call->model, weight_source.placement(), reader.placement(), hosts)) {
    auto path = hosts[sender] == hosts[receiver] ? &Traffic::intra_node : &Traffic::inter_node;
    if (sender == receiver) path = &Traffic::own;
    for (const schema::SliceCopy& copy : messages | std::views::join) {
      const double bytes = real(copy.from.rect.size()) * problem.workload.value_bytes();
      sent[sender].*path += bytes;
      received[receiver].*path += bytes;
    }
  }
  double slowest = 0;
  for (std::size_t worker = 0; worker < hosts.size(); ++worker) {
    slowest = std::max({slowest, sent[worker].seconds(reader.device()),
                        received[worker].seconds(reader.device())});
  }
  return slowest;
}

double count_layer_weights(const schema::ModelSpec& model) {
  int64_t weights = 0;
  for (const schema::LayerSpec& layer : model.layers()) weights += layer.matmul_weights();
  return real(weights);
}

// The weights of the layers that one worker reads for each decoded token, at the least.
double count_read_weights(const CallLayout& layout) {
  const ShardedModel& model = layout.divided->sharded;
  double weights = 0;
  for (const StageGroup& stage : model.stages) {
    for (std::size_t kind = 0; kind < model.layer_kinds.size(); ++kind) {
      for (const schema::BlockFootprint& block : model.layer_kinds[kind]) {
        const double dense = real(block.weights_with(0));
        const double own = dense + ((real(block.active_weights()) - dense) / real(layout.ep));
        weights += own * real(stage.count * stage.layer_counts[kind]);
      }
    }
  }
  return weights;
}

double count_flops(const ModelCall& call, const Workload& workload, bool may_reuse) {
  const PassShape group = describe_group(workload);
  const schema::ModelSpec& model = call.model;
  const double body = 2 * real(workload.rows) * group.tokens * count_layer_weights(model);
  const double forward =
      body + (2 * real(workload.rows) * group.scored * real(model.hidden() * model.head_outputs()));
  if (call.kind != CallKind::train) return forward;
  return (forward * (model.has_lora() ? 2 : 3)) - (may_reuse ? forward : 0);
}

}  // namespace

std::vector<CallDurations> predict_durations(const Problem& problem, const CandidatePlan& candidate,
                                             const LengthDistribution& lengths,
                                             ReshardTiming transfers) {
  std::vector<CallDurations> all;
  for (const PlacedCall& placed : candidate.calls()) {
    CallDurations& durations = all.emplace_back();
    measure_work(problem, placed, lengths, /*is_optimistic=*/false, durations);
    const int64_t moved_bytes = placed.max_over_stages(&MemoryModel::weights) -
                                placed.max_over_stages(&MemoryModel::whole_base);
    if (placed.weight_source < 0) {
      const int64_t bytes = placed.call->kind == CallKind::train
                                ? placed.max_over_stages(&MemoryModel::offloaded)
                                : moved_bytes;
      durations.offload = placed.options.offload ? real(bytes) / placed.device().host_link : 0;
      continue;
    }
    // A LoRA reference (`is_frozen`) reads only the frozen base, so it is resharded in each step
    // only if offloading frees its copy.
    const PlacedCall& weight_source = candidate.calls()[placed.weight_source];
    const bool is_frozen = placed.call->model.lora.rank != weight_source.call->model.lora.rank;
    if (placed.call->kind == CallKind::generate && placed.shares_weights) {
      durations.generation.lengthen(
          time_cache_copies(weight_source, count_cached_tokens(weight_source, problem.workload)));
    }
    if (placed.shares_weights || (is_frozen && !placed.options.offload)) continue;
    durations.reshard =
        transfers == ReshardTiming::listed && !is_frozen && !weight_source.options.shard_weights
            ? time_reshard_plan(problem, placed, weight_source)
            : estimate_resharding(placed, weight_source, real(moved_bytes));
  }
  return all;
}

CallDurations predict_least_durations(const Problem& problem, const PlacedCall& alone,
                                      const LengthDistribution& lengths) {
  CallDurations durations;
  measure_work(problem, alone, lengths, /*is_optimistic=*/true, durations);
  return durations;
}

double time_bare_matmuls(const SearchSpace& space, const LengthDistribution& lengths) {
  const Problem& problem = space.problem();
  const Workload& workload = problem.workload;
  double rate = 0;
  double bandwidth = 0;
  for (const auto& [device, count, size] : problem.cluster) {
    rate += real(count * size) * device.flops *
            std::max(device.training.matmul_share, device.generation.matmul_share);
    bandwidth = std::max(bandwidth, device.bandwidth * device.generation.memory_share);
  }
  // The result is the larger of two times. One is the arithmetic, with all workers at their best
  // rate. The other is sequential decoding, in which every step reads one token's weights in all
  // layers, under the layout that divides them furthest.
  double flops = 0;
  double decoding = 0;
  const bool may_reuse = problem.cluster.front().device.is_exact && problem.generates();
  for (int index = 0; index < space.calls(); ++index) {
    const ModelCall& call = problem.calls[index];
    if (call.off_step_share > 0 || call.classifier_params > 0) continue;
    flops += count_flops(call, workload, may_reuse);
    if (call.kind != CallKind::generate) continue;
    const double weights =
        std::ranges::min(space.layouts(index) | std::views::transform(count_read_weights));
    decoding = count_decode_steps(lengths, real(workload.rows * workload.samples)) * weights *
               weight_bytes(call.model.quantization, workload.value_bytes()) / bandwidth;
  }
  return std::max(flops / rate, decoding);
}

}  // namespace rollmesh::planner
