#include "plan/fit.h"

#include <algorithm>
#include <iomanip>
#include <numeric>

#include "base/error.h"

namespace rollmesh::plan {
namespace {

using spec::Layout;
using spec::page_tokens;

// The rest is left for fragmentation, the tokenizer and reward functions.
constexpr double usable_share = 0.9;

std::string show_bytes(double bytes) {
  return concat(std::fixed, std::setprecision(2), bytes / (1U << 30U), " GiB");
}

// The largest value in [least, most] that passes, or `least` if none does.
template <class Test>
int64_t largest(int64_t least, int64_t most, const Test& passes) {
  while (least < most) {
    const int64_t middle = least + divide_up(most - least, 2);
    if (passes(middle)) {
      least = middle;
    } else {
      most = middle - 1;
    }
  }
  return least;
}

int64_t pinned_at_least(int64_t pinned, int64_t least, const std::string& key) {
  if (pinned < least) {
    throw InputError(concat("placement.", key, " is ", pinned, ", but the longest prompt and one ",
                            "sample, or pair, need ", least,
                            ". Raise it, or remove it to have it chosen."));
  }
  return pinned;
}

int64_t usable_bytes(const Device& device) {
  return static_cast<int64_t>(static_cast<double>(device.free_bytes) * usable_share);
}

// Chooses one call's token counts.
class Fitter {
 public:
  // For each shard of its layout, `resident` has the most that a worker with that shard holds
  // throughout the call.
  Fitter(const std::vector<Memory>& shards, std::vector<int64_t> resident, const Workload& workload,
         const Device& device)
      : shards_(shards), resident_(std::move(resident)), workload_(workload), device_(device) {}

  // On the fullest worker. `passing` is a function of a shard's Memory and the layout.
  template <class Passing>
  [[nodiscard]] int64_t peak(const Passing& passing, const Layout& layout) const {
    int64_t most = 0;
    for (std::size_t index = 0; index < shards_.size(); ++index) {
      most = std::max(most, resident_[index] + std::invoke(passing, shards_[index], layout));
    }
    return most;
  }

  [[nodiscard]] Layout generate(const Call& call, Layout layout) const {
    const Pins& pins = call.pins;
    const int64_t rows = divide_up(workload_.rows, layout.dp);
    const int64_t prompt = round_up(workload_.prompt_tokens, page_tokens);
    const int64_t sample = round_up(workload_.completion_tokens - 1, page_tokens);
    const int64_t least = prompt + sample;
    const int64_t whole = rows * (prompt + (workload_.samples * sample));
    const int64_t busiest = rows * std::max(workload_.prompt_tokens, workload_.samples);
    layout.cache_tokens =
        pinned_at_least(pins.cache_tokens.value_or(least), least, "generate.cache_tokens");
    // Half of the spare memory at most: the cache decides how many samples advance together.
    const auto with_two_passes = [](const Memory& memory, const Layout& trial) {
      return memory.generate(trial) + memory.pass(trial.micro_batch_tokens);
    };
    layout.micro_batch_tokens = pins.micro_batch_tokens.value_or(
        widest(1, std::min(busiest, device_.efficient_tokens), with_two_passes, layout));
    if (pins.cache_tokens) return layout;
    const int64_t pages = largest(least / page_tokens, whole / page_tokens, [&](int64_t trial) {
      layout.cache_tokens = trial * page_tokens;
      return fits(&Memory::generate, layout);
    });
    layout.cache_tokens = pages * page_tokens;
    return layout;
  }

  [[nodiscard]] Layout score(const Call& call, const Layout& layout) const {
    return with_micro_batch(call, &Memory::score, layout);
  }

  [[nodiscard]] Layout train(const Call& call, Layout layout) const {
    const Pins& pins = call.pins;
    layout.recompute = pins.recompute.value_or(false);
    const Layout first = with_micro_batch(call, &Memory::train, layout);
    if (pins.recompute || fits(&Memory::train, first)) return first;
    layout.recompute = true;
    return with_micro_batch(call, &Memory::train, layout);
  }

 private:
  template <class Passing>
  [[nodiscard]] bool fits(const Passing& passing, const Layout& layout) const {
    return peak(passing, layout) <= usable_bytes(device_);
  }

  template <class Passing>
  [[nodiscard]] int64_t widest(int64_t least, int64_t most, const Passing& passing,
                               Layout layout) const {
    return largest(least, most, [&](int64_t tokens) {
      layout.micro_batch_tokens = tokens;
      return fits(passing, layout);
    });
  }

  // As many tokens as fit and make the kernels faster. Cutting a group costs no arithmetic.
  template <class Passing>
  [[nodiscard]] Layout with_micro_batch(const Call& call, const Passing& passing,
                                        Layout layout) const {
    const Pins& pins = call.pins;
    const int64_t least =
        workload_.packed_tokens(workload_.has_pairs && call.work == Work::train ? 2 : 1);
    int64_t most = workload_.rows * workload_.packed_tokens(workload_.samples);
    // With four micro-batches for each stage but one, a pipeline idles for a fifth of its time.
    if (layout.pp > 1) most /= layout.dp * 4 * (layout.pp - 1);
    most = std::min(most, workload_.prompt_tokens + device_.efficient_tokens);
    layout.micro_batch_tokens =
        pins.micro_batch_tokens
            ? pinned_at_least(*pins.micro_batch_tokens, least, call.name + ".micro_batch_tokens")
            : widest(least, most, passing, layout);
    return layout;
  }

  const std::vector<Memory>& shards_;
  std::vector<int64_t> resident_;
  Workload workload_;
  Device device_;
};

struct Attempt {
  spec::Plan plan;
  int64_t resident = 0;  // the most that a worker holds throughout a call
};

// Completes the layouts of a plan whose meshes and ways of saving memory are chosen.
class Layouts {
 public:
  Layouts(const std::vector<Call>& calls, const Workload& workload, const Device& device,
          int64_t workers, spec::Plan plan)
      : calls_(calls),
        workload_(workload),
        device_(device),
        workers_(workers),
        plan_(std::move(plan)) {
    for (const Call& call : calls) {
      const Layout& layout = placement(call).layout;
      for (int64_t shard = 0; shard < layout.pp * layout.tp && call.foreign_bytes == 0; ++shard) {
        shards_[call.name].emplace_back(call.model, workload, device, layout, shard / layout.tp,
                                        shard % layout.tp);
      }
    }
  }

  [[nodiscard]] Attempt complete() const {
    Attempt attempt = {plan_};
    const auto place = [&](const Call& call, auto choose, auto passing) {
      const std::vector<int64_t> resident = resident_during(call);
      attempt.resident = std::max(attempt.resident, std::ranges::max(resident));
      int64_t peak = resident.front();
      if (call.foreign_bytes == 0) {
        const Fitter fitter(shards_.at(call.name), resident, workload_, device_);
        Layout& layout = attempt.plan.calls.at(call.name).layout;
        layout = (fitter.*choose)(call, layout);
        peak = fitter.peak(passing, layout);
      }
      // The calls take turns, so the largest counts.
      attempt.plan.peak_bytes = std::max(attempt.plan.peak_bytes, peak);
    };
    for (const Call& call : calls_) {
      if (call.work == Work::generate) place(call, &Fitter::generate, &Memory::generate);
      if (call.work == Work::score) place(call, &Fitter::score, &Memory::score);
      if (call.work == Work::train) place(call, &Fitter::train, &Memory::train);
    }
    return attempt;
  }

 private:
  [[nodiscard]] const spec::Placement& placement(const Call& call) const {
    return plan_.calls.at(call.name);
  }

  [[nodiscard]] bool shares(const Call& call) const {
    return !call.holder.empty() && !call.lags &&
           spec::can_share_weights(placement(call), plan_.calls.at(call.holder));
  }

  [[nodiscard]] bool is_present(const Call& call, const Call& running) const {
    if (!placement(call).layout.offload || call.work == running.work) return true;
    if (call.work != Work::train || running.work != Work::score) return false;
    // The policy's training begins while groups are still being scored, unless it waits for a
    // scorer to leave. A critic is back before that.
    const auto leaves = [&](const Call& other) {
      return other.work == Work::score && placement(other).layout.offload;
    };
    return call.model.scalar_head || std::ranges::none_of(calls_, leaves);
  }

  // What the worker at `slot` of a call's mesh holds for it while another is running.
  [[nodiscard]] int64_t held(const Call& call, std::size_t slot, const Call& running) const {
    if (&call != &running && (call.is_early || running.is_early)) return 0;
    if (call.foreign_bytes > 0) return call.foreign_bytes;
    if (shares(call)) return 0;
    const std::vector<Memory>& shards = shards_.at(call.name);
    const Memory& memory = shards[slot % shards.size()];
    if (is_present(call, running))
      return call.work == Work::train ? memory.trained() : memory.weights();
    return running.holder == call.name && shares(running) ? memory.weights() : memory.base();
  }

  // By shard of the call.
  [[nodiscard]] std::vector<int64_t> resident_during(const Call& running) const {
    std::vector<int64_t> by_worker(workers_);
    for (const Call& call : calls_) {
      const std::vector<int64_t>& mesh = placement(call).mesh;
      for (std::size_t slot = 0; slot < mesh.size(); ++slot)
        by_worker[mesh[slot]] += held(call, slot, running);
    }
    const auto& [mesh, layout] = placement(running);
    std::vector<int64_t> by_shard(layout.pp * layout.tp);
    for (std::size_t slot = 0; slot < mesh.size(); ++slot) {
      int64_t& most = by_shard[slot % by_shard.size()];
      most = std::max(most, by_worker[mesh[slot]]);
    }
    return by_shard;
  }

  const std::vector<Call>& calls_;
  Workload workload_;
  Device device_;
  int64_t workers_;
  spec::Plan plan_;
  std::map<std::string, std::vector<Memory>> shards_;
};

std::string remedies(const std::vector<Call>& calls, const Workload& workload, bool weights_fit) {
  const auto has = [&](const char* name) {
    return std::ranges::any_of(
        calls, [&](const Call& call) { return call.name == name && !call.is_early; });
  };
  const Call& first = calls.front();
  std::vector<std::string> ways;
  if (weights_fit) {
    if (std::ranges::any_of(calls, [](const Call& call) { return call.pins != Pins(); }))
      ways.emplace_back("placement: auto");
    ways.emplace_back(has("generate") ? "a lower sampling.max_new_tokens or data.max_prompt_tokens"
                                      : "a lower data.max_tokens");
  }
  const bool trains_all = first.work == Work::train && first.model.lora_rank == 0;
  if (trains_all) ways.emplace_back("lora: {rank: 16}");
  if (trains_all && workload.optimizer_moments > 0) ways.emplace_back("optimizer.name: sgd");
  ways.push_back(concat("more workers, each with memory of its own, and a higher placement.",
                        first.name, ".pp or tp"));
  if (trains_all && has("reference"))
    ways.emplace_back("loss.kl: 0, or `offload: true` for reference and train");
  if (!trains_all && !workload.bfloat16) ways.emplace_back("dtype: bfloat16");
  ways.emplace_back("a smaller model");
  return join(ways);
}

spec::Plan place_calls(const std::vector<Call>& calls, int64_t workers) {
  spec::Placement first = {.mesh = std::vector<int64_t>(workers)};
  std::iota(first.mesh.begin(), first.mesh.end(), 0);
  spec::Plan plan;
  for (const Call& call : calls) {
    const Pins& pins = call.pins;
    spec::Placement fallback = call.holder.empty() ? first : plan.calls.at(call.holder);
    if (call.foreign_bytes > 0) fallback.layout = {};
    spec::Placement placement = choose_mesh(call.foreign_bytes > 0 ? nullptr : &call.model, workers,
                                            call.name, pins, fallback);
    Layout& layout = placement.layout;
    layout.offload = pins.offload.value_or(false);
    layout.shard_weights = pins.shard_weights.value_or(false);
    layout.shard_gradients = pins.shard_gradients.value_or(layout.shard_weights);
    if (layout.shard_weights && !layout.shard_gradients) {
      throw InputError(concat("placement.", call.name,
                              ".shard_weights is true, but shard_gradients is false, and the first "
                              "needs the second. Remove shard_gradients."));
    }
    if (plan.calls.empty()) first = placement;
    plan.calls[call.name] = std::move(placement);
  }
  return plan;
}

// Ways to save memory that the user has left open, each slower than the one before.
constexpr int economies = 3;

void economise(const Call& call, int step, Layout& layout) {
  const Pins& pins = call.pins;
  if (step == 0 && !call.holder.empty() && !call.lags) layout.offload = pins.offload.value_or(true);
  if (call.work != Work::train) return;
  if (step == 1) layout.shard_gradients = pins.shard_gradients.value_or(true);
  if (step == 2) layout.shard_weights = pins.shard_weights.value_or(layout.shard_gradients);
}

}  // namespace

spec::Plan fit(const std::vector<Call>& calls, const Workload& workload, const Device& device,
               int64_t workers) {
  spec::Plan plan = place_calls(calls, workers);
  Attempt best = Layouts(calls, workload, device, workers, plan).complete();
  const int64_t room = usable_bytes(device);
  for (int step = 0; best.plan.peak_bytes > room && step < economies; ++step) {
    for (const Call& call : calls) economise(call, step, plan.calls.at(call.name).layout);
    Attempt attempt = Layouts(calls, workload, device, workers, plan).complete();
    if (attempt.plan.peak_bytes < best.plan.peak_bytes) best = std::move(attempt);
  }
  if (best.plan.peak_bytes > room) {
    throw InputError(concat(
        "this run needs ", show_bytes(static_cast<double>(best.plan.peak_bytes) / usable_share),
        " of free memory", workers > 1 ? " per worker (" : " (",
        show_bytes(static_cast<double>(best.resident)),
        " of it for weights and their training state), but ",
        workers > 1 ? "one has " : "the device has ",
        show_bytes(static_cast<double>(device.free_bytes)),
        ". These need less: ", remedies(calls, workload, best.resident <= room), "."));
  }
  return best.plan;
}

}  // namespace rollmesh::plan
