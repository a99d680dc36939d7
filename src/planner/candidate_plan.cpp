#include "planner/candidate_plan.h"

#include <algorithm>
#include <set>

#include "planner/token_count_fitter.h"
#include "schema/sampling_mask.h"

namespace rollmesh::planner {
namespace {

using schema::CallOptions;

// A model that transformers runs has 4 bytes of float32 weights per parameter, and its forward pass
// may need as much memory again.
constexpr int64_t transformers_bytes_per_param = 8;

// Returns the host memory that a call offloads to. A call that reads a trainer's weights needs
// none, since it frees its copy instead.
int64_t count_host_bytes(const PlacedCall& placed) {
  if (placed.weight_source >= 0) return 0;
  if (placed.call->kind != CallKind::train)
    return placed.max_over_stages(&MemoryModel::pinned_weights);
  int64_t most = 0;
  for (const MemoryModel& memory : placed.memories)
    most = std::max(most, memory.trained_on_host(placed.options));
  return most;
}

// Returns a call whose sizes and memory figures have yet to be chosen.
PlacedCall place_call(const SearchSpace& space, int index, const CallLayout& layout,
                      const MemoryStrategy& strategy) {
  PlacedCall placed = {&space.problem().calls[index], layout, strategy.micro_batch_divisor,
                       space.weight_source(index)};
  placed.shape = layout.shape();
  placed.options = {.recompute = strategy.recompute,
                    .shard_gradients = strategy.sharding >= 2,
                    .shard_weights = strategy.sharding == 3,
                    .offload = strategy.offload,
                    .offload_optimizer = strategy.offload_optimizer,
                    .offload_activations = strategy.offload_activations};
  if (layout.divided == nullptr) return placed;
  const Workload workload = space.problem().workload_of(*placed.call);
  for (const ShardInventory& inventory : layout.divided->inventories)
    placed.memories.emplace_back(inventory, workload, placed.device(), placed.shape,
                                 placed.options);
  return placed;
}

// Whether training could reuse the forward pass of a sampler that shares its weights. That needs a
// single data-parallel replica, because a group may be trained on any replica, and exact kernels,
// because others round the two passes differently.
bool can_reuse_activations(const PlacedCall& trainer) {
  return trainer.call->kind == CallKind::train && trainer.shape.dp == 1 && trainer.shape.cp == 1 &&
         !trainer.cuts_sequences && !trainer.options.recompute && !trainer.options.offload &&
         trainer.device().is_exact;
}

}  // namespace

PlacedCall place_alone(const SearchSpace& space, int index, const CallLayout& layout,
                       const MemoryStrategy& strategy) {
  const Problem& problem = space.problem();
  PlacedCall placed = place_call(space, index, layout, strategy);
  fit_largest_token_counts(placed, problem.workload);
  const bool has_sampler = std::ranges::any_of(problem.calls, [&](const ModelCall& call) {
    return call.kind == CallKind::generate && call.weight_source == placed.call->name;
  });
  if (has_sampler && problem.workload.algorithm.max_staleness == 0 &&
      can_reuse_activations(placed)) {
    const int64_t room = std::max<int64_t>(0, placed.device().free_bytes - placed.resident_bytes) /
                         placed.max_over_stages(&MemoryModel::reused);
    placed.options.reuse_tokens = std::min(room, placed.call->pins.reuse_tokens.value_or(room));
  }
  return placed;
}

template <class Bytes>
int64_t CandidatePlan::max_sum_per_worker(const WorkerSet& mesh, const Bytes& bytes) const {
  std::vector<int64_t> amounts;
  for (const PlacedCall& placed : calls_) amounts.push_back(bytes(placed));
  // The sum can rise only at the first rank of one of a call's `WorkerSet::runs`, so only those
  // ranks are checked.
  int64_t most = 0;
  for (const PlacedCall& beginning : calls_) {
    for (const Range& run : beginning.worker_set().runs) {
      if (!mesh.has(run.first)) continue;
      int64_t sum = 0;
      for (std::size_t index = 0; index < calls_.size(); ++index)
        sum += calls_[index].worker_set().has(run.first) ? amounts[index] : 0;
      most = std::max(most, sum);
    }
  }
  return most;
}

CandidatePlan::CandidatePlan(const SearchSpace& space, const Choices& choices)
    : workload_(space.problem().workload) {
  calls_.reserve(space.calls());
  for (int index = 0; index < space.calls(); ++index) {
    PlacedCall& placed =
        calls_.emplace_back(place_call(space, index, space.layouts(index)[choices[index].layout],
                                       space.strategies(index)[choices[index].strategy]));
    placed.shares_weights = can_share(placed);
  }
  for (PlacedCall& running : calls_) {
    const int64_t transformers_bytes =
        running.call->classifier_params * transformers_bytes_per_param;
    const auto held_by = [&](const PlacedCall& placed) { return held_bytes(placed, running); };
    fit_token_counts(running, workload_,
                     max_sum_per_worker(running.worker_set(), held_by) + transformers_bytes +
                         count_mask_bytes(running));
  }
  for (PlacedCall& placed : calls_) {
    const CallOptions& options = placed.options;
    if (options.offload || options.offload_optimizer || options.offload_activations)
      placed.host_bytes = max_sum_per_worker(placed.worker_set(), count_host_bytes);
  }
  for (const PlacedCall& placed : calls_) {
    if (placed.call->kind == CallKind::generate && placed.shares_weights &&
        placed.call->off_step_share == 0)
      fit_activation_cache(placed);
  }
}

// Gives left-over memory to the activation cache, through which training reuses generation's
// forward pass.
void CandidatePlan::fit_activation_cache(const PlacedCall& sampler) {
  PlacedCall& trainer = calls_[sampler.weight_source];
  CallOptions& options = trainer.options;
  if (!can_reuse_activations(trainer)) return;
  const std::optional<int64_t> pinned = trainer.call->pins.reuse_tokens;
  std::vector<PlacedCall*> colocated;
  int64_t peak = 0;
  for (PlacedCall& placed : calls_) {
    if (placed.worker_set().count_shared(trainer.worker_set()) == 0) continue;
    colocated.push_back(&placed);
    peak = std::max(peak, placed.peak_bytes);
  }
  const double spare = (real(trainer.device().free_bytes) * usable_share) - real(peak);
  const int64_t per_token = trainer.max_over_stages(&MemoryModel::reused);
  const int64_t full_batch = workload_.rows * workload_.packed_tokens(workload_.samples);
  // A micro-batch that is read from the cache needs a little more memory than one that the trainer
  // computes.
  int64_t extra = trainer.shape.pp * options.micro_batch_tokens / 4;
  // A CUDA graph keeps all activations of its padded batch until they are stored, and so does the
  // pass that precedes its capture.
  if (sampler.device().has_graphs)
    extra += 3 * std::min(workload_.rows * workload_.samples, sampler.options.micro_batch_tokens);
  // Unless its size is pinned, the cache takes at most half of any spare memory that other programs
  // use too.
  const bool takes_all = pinned || trainer.device().is_dedicated;
  const int64_t room = static_cast<int64_t>(spare / (takes_all ? 1 : 2)) / per_token;
  const int64_t tokens = std::min({room - extra, full_batch, pinned.value_or(full_batch)});
  // Filling the cache costs about a tenth of a forward pass, and only a step's first update can
  // read it. The cache therefore saves no time in a step with many updates.
  if (tokens <= 0 || (!pinned && workload_.updates * workload_.iterations > 4)) return;
  options.reuse_tokens = tokens;
  for (PlacedCall* placed : colocated) placed->peak_bytes += (tokens + extra) * per_token;
}

// Returns the size of the sampling masks' store on the workers of `running`. A sampler has one if
// it is a single replica with its trainer's mesh, and waits for each update. A reference on other
// workers would leave it without one, which is not counted as a saving.
int64_t CandidatePlan::count_mask_bytes(const PlacedCall& running) const {
  if (!workload_.has_sampling_masks || workload_.algorithm.max_staleness > 0) return 0;
  for (const PlacedCall& sampler : calls_) {
    if (sampler.call->kind != CallKind::generate || sampler.call->off_step_share > 0 ||
        sampler.weight_source < 0 || !sampler.device().stores_masks || sampler.shape.dp > 1)
      continue;
    const PlacedCall& trainer = calls_[sampler.weight_source];
    const WorkerSet& workers = sampler.worker_set();
    if (trainer.shape == sampler.shape && trainer.worker_set().runs == workers.runs &&
        running.worker_set().count_shared(workers) > 0) {
      const int64_t tokens = workload_.rows * workload_.samples * workload_.completion_tokens;
      return schema::mask_store_bytes(tokens, sampler.call->model.vocabulary());
    }
  }
  return 0;
}

bool CandidatePlan::can_share(const PlacedCall& reader) const {
  if (reader.weight_source < 0 ||
      (reader.call->kind == CallKind::generate && workload_.algorithm.max_staleness > 0))
    return false;
  const PlacedCall& weight_source = calls_[reader.weight_source];
  if (weight_source.options.shard_weights || reader.shape.pp != weight_source.shape.pp ||
      reader.shape.tp != weight_source.shape.tp || reader.shape.ep != weight_source.shape.ep)
    return false;
  if (reader.worker_set().runs.size() > 1 || weight_source.worker_set().runs.size() > 1 ||
      reader.shape.cp > 1 || weight_source.shape.cp > 1)
    return schema::can_share_weights(reader.placement(), weight_source.placement());
  // For consecutive ranks, this equals `can_share_weights` without visiting every worker.
  const Range own = reader.worker_set().runs.front();
  const Range theirs = weight_source.worker_set().runs.front();
  return intersect(own, theirs) == own &&
         (own.first - theirs.first) % (reader.shape.ep * reader.shape.replica_workers()) == 0;
}

bool CandidatePlan::is_resident(const PlacedCall& placed, const PlacedCall& running) const {
  if (!placed.options.offload) return true;
  if (placed.call->off_step_share > 0) return false;
  if (placed.call->kind == running.call->kind) return true;
  // In asynchronous training, any other call may run during generation.
  if (workload_.algorithm.max_staleness > 0 && running.call->kind == CallKind::generate)
    return true;
  if (placed.call->kind != CallKind::train || running.call->kind != CallKind::score) return false;
  // The policy starts training while groups are still being scored, unless it must wait for a
  // scorer to be offloaded. A critic's trainer counts as resident during all scoring.
  const auto is_offloaded_scorer = [](const PlacedCall& other) {
    return other.call->kind == CallKind::score && other.options.offload;
  };
  return placed.call->model.scalar_head || std::ranges::none_of(calls_, is_offloaded_scorer);
}

int64_t CandidatePlan::held_bytes(const PlacedCall& placed, const PlacedCall& running) const {
  if (&placed == &running || placed.shares_weights || placed.call->runs_before_training() ||
      running.call->runs_before_training())
    return 0;
  if (placed.call->classifier_params > 0)
    return placed.call->classifier_params * transformers_bytes_per_param;
  if (is_resident(placed, running))
    return placed.max_over_stages(placed.call->kind == CallKind::train ? &MemoryModel::trained
                                                                       : &MemoryModel::weights);
  // An offloaded call keeps only its LoRA base on the device, or its weights if `running` reads
  // them in place.
  const bool is_read = running.shares_weights && &calls_[running.weight_source] == &placed;
  return placed.max_over_stages(is_read ? &MemoryModel::weights : &MemoryModel::base);
}

double CandidatePlan::memory_load() const {
  double most = 0;
  for (const PlacedCall& placed : calls_)
    most = std::max({most, placed.device_load(), placed.host_load()});
  return most;
}

schema::Plan CandidatePlan::plan() const {
  // `is_compared` selects the calls whose log-probabilities are compared with each other, and whose
  // kernels can make them bit-identical across tp sizes.
  const auto is_compared = [](const PlacedCall& placed) {
    return placed.device().is_exact && placed.call->classifier_params == 0 &&
           !placed.call->model.scalar_head;
  };
  std::set<int64_t> tps;
  for (const PlacedCall& placed : calls_) {
    if (is_compared(placed)) tps.insert(placed.shape.tp);
  }
  schema::Plan plan;
  for (const PlacedCall& placed : calls_) {
    schema::Placement& placement = plan.calls[placed.call->name] = placed.placement();
    if (is_compared(placed) && tps.size() > 1)
      placement.matched_tp_sizes.assign(tps.begin(), tps.end());
    // The calls on a worker take turns, and each call's peak includes what the others keep there.
    plan.peak_bytes = std::max(plan.peak_bytes, placed.peak_bytes);
  }
  return plan;
}

}  // namespace rollmesh::planner
