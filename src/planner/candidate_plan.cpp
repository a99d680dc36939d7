#include "planner/candidate_plan.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "schema/sampling_mask.h"

namespace rollmesh::planner {
namespace {

using schema::CallOptions;
using schema::page_tokens;

// A model that transformers runs has 4 bytes of float32 weights per parameter, and its forward pass
// may need as much memory again.
constexpr int64_t transformers_bytes_per_param = 8;

// If memory allows, groups that are this many times shorter than the mean still fill a micro-batch.
constexpr int64_t shortest_group_ratio = 3;

// The planner cuts sequences into no smaller chunks than this, since those would be too slow.
constexpr int64_t min_chunk_tokens = 256;

// With fewer rows than this, an expert's matmuls wait for its weights to be read.
constexpr int64_t efficient_expert_rows = 512;

// Returns the size of a micro-batch beyond which the time per token stops falling.
int64_t count_efficient_tokens(const PlacedCall& placed) {
  const int64_t dense = placed.device().efficient_tokens;
  for (const schema::BlockSpec& block : placed.call->model.layers().back().blocks) {
    if (const auto* spec = std::get_if<schema::ExpertsSpec>(&block.kind))
      return std::max(dense,
                      efficient_expert_rows * spec->experts / (spec->top_k * placed.shape.ep));
  }
  return dense;
}

// Returns the size of a pass whose arithmetic takes as long as reading its weights. A smaller pass
// saves no time, so it only slows the prefill, whose prompts are cut into such passes.
int64_t count_ridge_tokens(const DeviceSpec& device, const Workload& workload) {
  return static_cast<int64_t>(device.flops * workload.value_bytes() / (2 * device.bandwidth));
}

// Binary search for the largest value in [least, most] that passes. Returns `least` if none does.
template <class Test>
int64_t largest_passing(int64_t least, int64_t most, const Test& passes) {
  if (most <= least || passes(most)) return std::max(least, most);
  while (least < most) {
    const int64_t middle = least + ceil_div(most - least, 2);
    if (passes(middle)) {
      least = middle;
    } else {
      most = middle - 1;
    }
  }
  return least;
}

int64_t check_pinned_tokens(int64_t pinned, int64_t least, const ModelCall& call, const char* key) {
  if (pinned < least) {
    throw InputError(concat("placement.", call.name, ".", key, " is ", pinned,
                            ", but the longest prompt and one sample, or pair, need ", least,
                            ". Raise it, or remove it to have it chosen."));
  }
  return pinned;
}

// Chooses one call's `micro_batch_tokens` and the size of its KV cache, and fills in its memory
// figures. `other_bytes` is the memory that other calls keep on its workers.
class TokenCountFitter {
 public:
  TokenCountFitter(PlacedCall& placed, const Workload& workload, int64_t other_bytes)
      : placed_(placed),
        options_(placed.options),
        workload_(workload),
        other_bytes_(other_bytes),
        usable_bytes_(static_cast<int64_t>(real(placed.device().free_bytes) * usable_share)) {}

  void fit() {
    const CallKind kind = placed_.call->kind;
    placed_.resident_bytes = peak([](const MemoryModel&, const CallOptions&) { return 0; });
    if (kind == CallKind::generate) {
      fit_generation();
      placed_.peak_bytes = peak(&MemoryModel::generate);
    } else if (kind == CallKind::train) {
      fit_training();
      placed_.peak_bytes = peak(&MemoryModel::train);
    } else {
      fit_micro_batch(&MemoryModel::score);
      placed_.peak_bytes = peak(&MemoryModel::score);
    }
  }

  // Gives each size the largest value that `fit` could choose with this much memory or less.
  void fit_upper_limits() {
    fit();
    const int64_t tokens = options_.micro_batch_tokens;
    const bool is_pinned = placed_.call->pins.micro_batch_tokens.has_value();
    if (placed_.call->kind == CallKind::generate) {
      // A smaller pass leaves more memory for the KV cache.
      if (!is_pinned) options_.micro_batch_tokens = 1;
      fit_kv_cache();
      options_.micro_batch_tokens = tokens;
      options_.state_slots = choose_state_slots(options_.cache_tokens);
    } else if (placed_.cuts_sequences && !is_pinned) {
      options_.micro_batch_tokens =
          ceil_div(workload_.longest_input(placed_.call->kind), placed_.shape.cp);
      placed_.cuts_sequences = false;
    }
  }

 private:
  // Returns the peak memory of the fullest stage. `working_bytes(memory, options)` gives what a
  // stage needs beyond its weights and training state.
  template <class WorkingBytes>
  [[nodiscard]] int64_t peak(const WorkingBytes& working_bytes) const {
    int64_t most = 0;
    for (const MemoryModel& memory : placed_.memories) {
      const int64_t own =
          placed_.call->kind == CallKind::train ? memory.trained() : memory.weights();
      most = std::max(
          most, (placed_.shares_weights ? 0 : own) + std::invoke(working_bytes, memory, options_));
    }
    return other_bytes_ + most;
  }

  template <class WorkingBytes>
  int64_t largest_micro_batch(int64_t least, int64_t most, const WorkingBytes& working_bytes) {
    return largest_passing(least, most, [&](int64_t tokens) {
      options_.micro_batch_tokens = tokens;
      return peak(working_bytes) <= usable_bytes_;
    });
  }

  // The slots of the KV cache that a prompt and `samples` completions take, at their longest.
  [[nodiscard]] int64_t count_cache_tokens(int64_t samples) const {
    return round_up(workload_.prompt_tokens, page_tokens) +
           (samples * round_up(workload_.completion_tokens - 1, page_tokens));
  }

  void fit_generation() {
    const PinnedSettings& pins = placed_.call->pins;
    const int64_t rows = ceil_div(workload_.rows, placed_.shape.dp);
    const int64_t least = count_cache_tokens(1);
    int64_t useful_tokens = rows * std::max(workload_.prompt_tokens, workload_.samples);
    if (placed_.micro_batch_divisor > 1) {
      // A smaller token budget per pass finishes the first groups sooner, so that later calls can
      // start on them.
      const int64_t wave =
          ceil_div(rows * workload_.samples, placed_.shape.pp * placed_.micro_batch_divisor);
      useful_tokens =
          std::min(useful_tokens, std::max(wave, count_ridge_tokens(placed_.device(), workload_)));
    }
    options_.cache_tokens = check_pinned_tokens(pins.cache_tokens.value_or(least), least,
                                                *placed_.call, "cache_tokens");
    options_.state_slots = choose_state_slots(0);
    // The forward pass's memory is counted twice, which limits it to half of the spare memory. The
    // other half is left for the KV cache, whose size decides how many samples decode together.
    const auto with_two_passes = [](const MemoryModel& memory, const CallOptions& trial) {
      return memory.generate(trial) + memory.pass(trial.micro_batch_tokens);
    };
    options_.micro_batch_tokens = pins.micro_batch_tokens.value_or(largest_micro_batch(
        1, std::min(useful_tokens, placed_.device().efficient_tokens), with_two_passes));
    fit_kv_cache();
  }

  // Chooses the largest KV cache that is useful and that fits beside the pass, and its state slots.
  void fit_kv_cache() {
    const PinnedSettings& pins = placed_.call->pins;
    const int64_t least = count_cache_tokens(1);
    const int64_t full_batch =
        ceil_div(workload_.rows, placed_.shape.dp) * count_cache_tokens(workload_.samples);
    const auto fits = [&](int64_t cache_tokens, int64_t state_slots) {
      options_.cache_tokens = cache_tokens;
      options_.state_slots = state_slots;
      return peak(&MemoryModel::generate) <= usable_bytes_;
    };
    const auto pages_fit = [&](int64_t pages) {
      return fits(pages * page_tokens, choose_state_slots(pages * page_tokens));
    };
    const int64_t tokens = pins.cache_tokens
                               ? *pins.cache_tokens
                               : page_tokens * largest_passing(least / page_tokens,
                                                               full_batch / page_tokens, pages_fit);
    options_.state_slots = largest_passing(choose_state_slots(0), choose_state_slots(tokens),
                                           [&](int64_t slots) { return fits(tokens, slots); });
    options_.cache_tokens = tokens;
  }

  // Returns enough state slots for the sequences that a KV cache holds on average, which is when
  // the samples are half done.
  [[nodiscard]] int64_t choose_state_slots(int64_t cache_tokens) const {
    if (placed_.max_over_stages(&MemoryModel::sequence_state) == 0) return 0;
    const double group_tokens = workload_.mean_prompt_tokens +
                                (real(workload_.samples) * workload_.mean_completion_tokens / 2);
    const double groups = std::min(real(cache_tokens) / std::max(1.0, group_tokens),
                                   real(ceil_div(workload_.rows, placed_.shape.dp)));
    const auto running =
        static_cast<int64_t>(groups * real(schema::group_state_slots(workload_.samples)));
    return std::max(schema::min_state_slots, schema::state_slots_for(running));
  }

  // Each group of a micro-batch keeps a recurrent state. The tokens are fitted to groups of the
  // mean length. Groups may turn out far shorter, so some spare memory goes to more states.
  void fit_training() {
    fit_micro_batch([&](const MemoryModel& memory, CallOptions trial) {
      trial.state_slots = count_groups(trial.micro_batch_tokens);
      return memory.train(trial);
    });
    const int64_t tokens = options_.micro_batch_tokens;
    options_.state_slots = largest_passing(
        count_groups(tokens), count_groups(shortest_group_ratio * tokens), [&](int64_t slots) {
          options_.state_slots = slots;
          return peak(&MemoryModel::train) <= usable_bytes_;
        });
  }

  // Returns how many groups of the mean length make up `tokens`, or 0 if they keep no recurrent
  // state.
  [[nodiscard]] int64_t count_groups(int64_t tokens) const {
    if (placed_.max_over_stages(&MemoryModel::sequence_state) == 0) return 0;
    const double fed =
        real(workload_.samples) * std::max(0.0, workload_.mean_completion_tokens - 1);
    const auto group_tokens =
        static_cast<int64_t>(std::max(1.0, workload_.mean_prompt_tokens + fed));
    return std::min(ceil_div(tokens, group_tokens), ceil_div(workload_.rows, placed_.shape.dp));
  }

  // Chooses the largest micro-batch that fits and that still makes the kernels faster. Splitting a
  // group costs no extra arithmetic, since its micro-batches share one pass over the prompt.
  template <class WorkingBytes>
  void fit_micro_batch(const WorkingBytes& working_bytes) {
    const ModelCall& call = *placed_.call;
    const int64_t cp = placed_.shape.cp;
    const int64_t whole = ceil_div(workload_.longest_input(call.kind), cp);
    const bool may_cut = call.classifier_params == 0 && !call.model.has_own_cache();
    if (const std::optional<int64_t> pinned = call.pins.micro_batch_tokens) {
      options_.micro_batch_tokens =
          check_pinned_tokens(*pinned, may_cut ? 1 : whole, call, "micro_batch_tokens");
      placed_.cuts_sequences = *pinned < whole;
      return;
    }
    int64_t most = ceil_div(workload_.rows, placed_.shape.dp) *
                   workload_.packed_tokens(workload_.samples) / cp;
    // With 4 * (pp - 1) micro-batches, the pipeline bubble is a fifth of the time.
    if (placed_.shape.pp > 1) most /= 4 * (placed_.shape.pp - 1);
    const int64_t efficient = count_efficient_tokens(placed_);
    most = std::min(most, (workload_.prompt_tokens / cp) + efficient) / placed_.micro_batch_divisor;
    const int64_t uncut = options_.micro_batch_tokens =
        largest_micro_batch(whole, most, working_bytes);
    const int64_t uncut_bytes = peak(working_bytes);
    if (uncut_bytes <= usable_bytes_ || !may_cut || whole <= min_chunk_tokens) return;
    // Chunks cost training a second forward pass, so they are the last resort.
    options_.micro_batch_tokens = largest_micro_batch(
        min_chunk_tokens, std::min(whole - 1, efficient / placed_.micro_batch_divisor),
        working_bytes);
    placed_.cuts_sequences = peak(working_bytes) < uncut_bytes;
    if (!placed_.cuts_sequences) options_.micro_batch_tokens = uncut;
  }

  PlacedCall& placed_;
  CallOptions& options_;
  const Workload& workload_;
  int64_t other_bytes_;
  int64_t usable_bytes_;
};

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
  TokenCountFitter(placed, problem.workload, 0).fit_upper_limits();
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

int64_t PlacedCall::max_over_stages(int64_t (MemoryModel::*bytes)() const) const {
  int64_t most = 0;
  for (const MemoryModel& memory : memories) most = std::max(most, (memory.*bytes)());
  return most;
}

double PlacedCall::device_load() const {
  return real(peak_bytes) / std::max(1.0, real(device().free_bytes) * usable_share);
}

double PlacedCall::host_load() const {
  return real(host_bytes) / std::max(1.0, device().host_bytes * usable_share);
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
    TokenCountFitter(running, workload_,
                     max_sum_per_worker(running.worker_set(), held_by) + transformers_bytes +
                         count_mask_bytes(running))
        .fit();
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
