#include "planner/candidate_plan.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace rollmesh::planner {
namespace {

using schema::CallOptions;
using schema::page_tokens;

// A foreign model's weights are in float32, and a pass may take as much again.
constexpr int64_t foreign_bytes_per_weight = 8;

// The largest value in [least, most] that passes, or `least` if none does.
template <class Test>
int64_t largest(int64_t least, int64_t most, const Test& passes) {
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

int64_t pinned_at_least(int64_t pinned, int64_t least, const ModelCall& call, const char* key) {
  if (pinned < least) {
    throw InputError(concat("placement.", call.name, ".", key, " is ", pinned,
                            ", but the longest prompt and one sample, or pair, need ", least,
                            ". Raise it, or remove it to have it chosen."));
  }
  return pinned;
}

// Chooses one call's token counts.
class Fitter {
 public:
  Fitter(PlacedCall& placed, const Workload& workload, int64_t others)
      : placed_(placed),
        layout_(placed.options),
        workload_(workload),
        others_(others),
        room_(static_cast<int64_t>(real(placed.device().free_bytes) * usable_share)) {}

  void fit() {
    const CallKind work = placed_.call->kind;
    placed_.resident_bytes = peak([](const MemoryModel&, const CallOptions&) { return 0; });
    if (work == CallKind::generate) {
      fit_generation();
      placed_.peak_bytes = peak(&MemoryModel::generate);
    } else {
      const auto passing = work == CallKind::train ? &MemoryModel::train : &MemoryModel::score;
      fit_micro_batch(passing);
      placed_.peak_bytes = peak(passing);
    }
  }

 private:
  // `passing` is a function of a stage's Memory and the layout.
  template <class Passing>
  [[nodiscard]] int64_t peak(const Passing& passing) const {
    int64_t most = 0;
    for (const MemoryModel& memory : placed_.memories) {
      const int64_t own =
          placed_.call->kind == CallKind::train ? memory.trained() : memory.weights();
      most = std::max(most, (placed_.shares ? 0 : own) + std::invoke(passing, memory, layout_));
    }
    return others_ + most;
  }

  template <class Passing>
  int64_t widest(int64_t least, int64_t most, const Passing& passing) {
    return largest(least, most, [&](int64_t tokens) {
      layout_.micro_batch_tokens = tokens;
      return peak(passing) <= room_;
    });
  }

  void fit_generation() {
    const PinnedSettings& pins = placed_.call->pins;
    const int64_t rows = ceil_div(workload_.rows, placed_.shape.dp);
    const int64_t prompt = round_up(workload_.prompt_tokens, page_tokens);
    const int64_t sample = round_up(workload_.completion_tokens - 1, page_tokens);
    const int64_t least = prompt + sample;
    const int64_t whole = rows * (prompt + (workload_.samples * sample));
    // A narrow pass completes the first groups sooner, for others to work on.
    const int64_t busiest =
        placed_.narrowing == 1
            ? rows * std::max(workload_.prompt_tokens, workload_.samples)
            : ceil_div(rows * workload_.samples, placed_.shape.pp * placed_.narrowing);
    layout_.cache_tokens =
        pinned_at_least(pins.cache_tokens.value_or(least), least, *placed_.call, "cache_tokens");
    // Half of the spare memory at most: the cache decides how many samples advance together.
    const auto with_two_passes = [](const MemoryModel& memory, const CallOptions& trial) {
      return memory.generate(trial) + memory.pass(trial.micro_batch_tokens);
    };
    layout_.micro_batch_tokens = pins.micro_batch_tokens.value_or(
        widest(1, std::min(busiest, placed_.device().efficient_tokens), with_two_passes));
    if (pins.cache_tokens) return;
    const int64_t pages = largest(least / page_tokens, whole / page_tokens, [&](int64_t trial) {
      layout_.cache_tokens = trial * page_tokens;
      return peak(&MemoryModel::generate) <= room_;
    });
    layout_.cache_tokens = pages * page_tokens;
  }

  // As many tokens as fit and make the kernels faster. Cutting a group costs no arithmetic.
  void fit_micro_batch(int64_t (MemoryModel::*passing)(const CallOptions&) const) {
    const ModelCall& call = *placed_.call;
    const int64_t least =
        workload_.packed_tokens(workload_.has_pairs && call.kind == CallKind::train ? 2 : 1);
    int64_t most =
        ceil_div(workload_.rows, placed_.shape.dp) * workload_.packed_tokens(workload_.samples);
    // With four micro-batches for each stage but one, a pipeline idles for a fifth of its time.
    if (placed_.shape.pp > 1) most /= 4 * (placed_.shape.pp - 1);
    most = std::min(most, workload_.prompt_tokens + placed_.device().efficient_tokens) /
           placed_.narrowing;
    const std::optional<int64_t> pinned = call.pins.micro_batch_tokens;
    layout_.micro_batch_tokens = pinned
                                     ? pinned_at_least(*pinned, least, call, "micro_batch_tokens")
                                     : widest(least, most, passing);
  }

  PlacedCall& placed_;
  CallOptions& layout_;
  const Workload& workload_;
  int64_t others_;
  int64_t room_;
};

// A call that reads another's weights frees its copy, and pins nothing.
int64_t count_pinned(const PlacedCall& placed) {
  if (placed.holder >= 0) return 0;
  return placed.most(placed.call->kind == CallKind::train ? &MemoryModel::pinned_trained
                                                          : &MemoryModel::pinned_weights);
}

}  // namespace

int64_t PlacedCall::most(int64_t (MemoryModel::*bytes)() const) const {
  int64_t most = 0;
  for (const MemoryModel& memory : memories) most = std::max(most, (memory.*bytes)());
  return most;
}

double PlacedCall::device_load() const {
  return real(peak_bytes) / std::max(1.0, real(device().free_bytes) * usable_share);
}

double PlacedCall::host_load() const {
  return real(pinned_bytes) / std::max(1.0, device().host_bytes * usable_share);
}

template <class Bytes>
int64_t CandidatePlan::sum_on_fullest(const WorkerSet& mesh, const Bytes& bytes) const {
  std::vector<int64_t> amounts;
  for (const PlacedCall& placed : calls_) amounts.push_back(bytes(placed));
  // The sum grows only where a mesh begins.
  int64_t most = 0;
  for (const PlacedCall& beginning : calls_) {
    for (const Range& run : beginning.mesh().runs) {
      if (!mesh.has(run.first)) continue;
      int64_t sum = 0;
      for (std::size_t index = 0; index < calls_.size(); ++index)
        sum += calls_[index].mesh().has(run.first) ? amounts[index] : 0;
      most = std::max(most, sum);
    }
  }
  return most;
}

CandidatePlan::CandidatePlan(const SearchSpace& space, const Choices& choices)
    : workload_(space.problem().workload) {
  calls_.reserve(space.calls());
  for (int index = 0; index < space.calls(); ++index) {
    const CallLayout& frame = space.layouts(index)[choices[index].layout];
    const auto [sharding, recompute, offload, narrowing] =
        space.strategies(index)[choices[index].strategy];
    PlacedCall& placed = calls_.emplace_back(
        PlacedCall{&space.problem().calls[index], frame, narrowing, space.holder(index)});
    placed.shape = frame.shape();
    placed.options = {.recompute = recompute,
                      .shard_gradients = sharding >= 2,
                      .shard_weights = sharding == 3,
                      .offload = offload};
    placed.shares = can_share(placed);
    if (frame.divided == nullptr) continue;
    for (const ShardInventory& inventory : frame.divided->inventories)
      placed.memories.emplace_back(inventory, workload_, placed.device(), placed.shape,
                                   placed.options);
  }
  for (PlacedCall& running : calls_) {
    const int64_t foreign = running.call->foreign_weights * foreign_bytes_per_weight;
    const auto held_by = [&](const PlacedCall& placed) { return held(placed, running); };
    Fitter(running, workload_, sum_on_fullest(running.mesh(), held_by) + foreign).fit();
    if (running.options.offload)
      running.pinned_bytes = sum_on_fullest(running.mesh(), count_pinned);
  }
  for (const PlacedCall& placed : calls_) {
    if (placed.call->kind == CallKind::generate && placed.shares && placed.call->aside == 0)
      fit_reuse(placed);
  }
}

// With memory that is left over. A group is trained on whichever replica has least to do, so
// there must be only one. Other kernels than ours round a sampler's pass differently.
void CandidatePlan::fit_reuse(const PlacedCall& sampler) {
  PlacedCall& trainer = calls_[sampler.holder];
  CallOptions& layout = trainer.options;
  if (trainer.shape.dp > 1 || layout.recompute || layout.offload ||
      trainer.call->kind != CallKind::train || !trainer.device().is_exact)
    return;
  std::vector<PlacedCall*> neighbours;
  int64_t peak = 0;
  for (PlacedCall& placed : calls_) {
    if (placed.mesh().count_shared(trainer.mesh()) == 0) continue;
    neighbours.push_back(&placed);
    peak = std::max(peak, placed.peak_bytes);
  }
  const double spare = (real(trainer.device().free_bytes) * usable_share) - real(peak);
  const int64_t per_token = trainer.most(&MemoryModel::reused);
  const int64_t whole = workload_.rows * workload_.packed_tokens(workload_.samples);
  // A tape that is taken from there is a little wider than the trainer's own.
  const int64_t extra = trainer.shape.pp * layout.micro_batch_tokens / 4;
  const std::optional<int64_t> pinned = trainer.call->pins.reuse_tokens;
  // Unless asked, it takes half at most: a host's memory is other programs' too.
  const int64_t room = static_cast<int64_t>(spare / (pinned ? 1 : 2)) / per_token;
  const int64_t tokens = std::min({room - extra, whole, pinned.value_or(whole)});
  // Writing them takes about a tenth of a forward pass, and only the first update reads any.
  if (tokens <= 0 || (!pinned && workload_.updates > 4)) return;
  layout.reuse_tokens = tokens;
  for (PlacedCall* placed : neighbours) placed->peak_bytes += (tokens + extra) * per_token;
}

bool CandidatePlan::can_share(const PlacedCall& reader) const {
  if (reader.holder < 0 ||
      (reader.call->kind == CallKind::generate && workload_.algorithm.max_staleness > 0))
    return false;
  const PlacedCall& holder = calls_[reader.holder];
  if (holder.options.shard_weights || reader.shape.pp != holder.shape.pp ||
      reader.shape.tp != holder.shape.tp)
    return false;
  if (reader.mesh().runs.size() > 1 || holder.mesh().runs.size() > 1)
    return schema::can_share_weights(reader.placement(), holder.placement());
  // The same, without a look at each of thousands of workers.
  const Range own = reader.mesh().runs.front();
  const Range theirs = holder.mesh().runs.front();
  return intersect(own, theirs) == own &&
         (own.first - theirs.first) % reader.shape.replica_workers() == 0;
}

bool CandidatePlan::is_present(const PlacedCall& placed, const PlacedCall& running) const {
  if (!placed.options.offload) return true;
  if (placed.call->aside > 0) return false;
  if (placed.call->kind == running.call->kind) return true;
  // The others run at any time while generation runs ahead.
  if (workload_.algorithm.max_staleness > 0 && running.call->kind == CallKind::generate)
    return true;
  if (placed.call->kind != CallKind::train || running.call->kind != CallKind::score) return false;
  // The policy's training begins while groups are still being scored, unless it waits for a scorer
  // to leave. A critic is back before that.
  const auto leaves = [](const PlacedCall& other) {
    return other.call->kind == CallKind::score && other.options.offload;
  };
  return placed.call->model.scalar_head || std::ranges::none_of(calls_, leaves);
}

// On the fullest of its workers.
int64_t CandidatePlan::held(const PlacedCall& placed, const PlacedCall& running) const {
  if (&placed == &running || placed.shares || placed.call->is_early() || running.call->is_early())
    return 0;
  if (placed.call->foreign_weights > 0)
    return placed.call->foreign_weights * foreign_bytes_per_weight;
  if (is_present(placed, running))
    return placed.most(placed.call->kind == CallKind::train ? &MemoryModel::trained
                                                            : &MemoryModel::weights);
  const bool is_read = running.shares && &calls_[running.holder] == &placed;
  return placed.most(is_read ? &MemoryModel::weights : &MemoryModel::base);
}

double CandidatePlan::load() const {
  double most = 0;
  for (const PlacedCall& placed : calls_)
    most = std::max({most, placed.device_load(), placed.host_load()});
  return most;
}

schema::Plan CandidatePlan::plan() const {
  // The calls whose log-probabilities are compared, on kernels that can make them the same bits.
  const auto is_compared = [](const PlacedCall& placed) {
    return placed.device().is_exact && placed.call->foreign_weights == 0 &&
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
    plan.peak_bytes = std::max(plan.peak_bytes, placed.peak_bytes);  // the calls take turns
  }
  return plan;
}

}  // namespace rollmesh::planner
