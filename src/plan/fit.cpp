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
                            "sample need ", least, ". Raise it, or remove it to have it chosen."));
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

  [[nodiscard]] Layout generate(const Pins& pins, Layout layout) const {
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

  [[nodiscard]] Layout reference(const Pins& pins, const Layout& layout) const {
    return with_micro_batch("reference", pins, &Memory::score, layout);
  }

  [[nodiscard]] Layout train(const Pins& pins, Layout layout) const {
    layout.recompute = pins.recompute.value_or(false);
    const Layout first = with_micro_batch("train", pins, &Memory::train, layout);
    if (pins.recompute || fits(&Memory::train, first)) return first;
    layout.recompute = true;
    return with_micro_batch("train", pins, &Memory::train, layout);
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
  [[nodiscard]] Layout with_micro_batch(const std::string& call, const Pins& pins,
                                        const Passing& passing, Layout layout) const {
    const int64_t least = workload_.packed_tokens(1);
    int64_t most = workload_.rows * workload_.packed_tokens(workload_.samples);
    // With four micro-batches for each stage but one, a pipeline idles for a fifth of its time.
    if (layout.pp > 1) most /= layout.dp * 4 * (layout.pp - 1);
    most = std::min(most, workload_.prompt_tokens + device_.efficient_tokens);
    layout.micro_batch_tokens =
        pins.micro_batch_tokens
            ? pinned_at_least(*pins.micro_batch_tokens, least, call + ".micro_batch_tokens")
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
  Layouts(const spec::Model& model, const Workload& workload, const Device& device, int64_t workers,
          spec::Plan plan)
      : workload_(workload), device_(device), workers_(workers), plan_(std::move(plan)) {
    for (const auto& [call, placement] : plan_.calls) {
      const Layout& layout = placement.layout;
      for (int64_t shard = 0; shard < layout.pp * layout.tp; ++shard) {
        shards_[call].emplace_back(model, workload, device, layout, shard / layout.tp,
                                   shard % layout.tp);
      }
    }
  }

  [[nodiscard]] Attempt complete(const std::map<std::string, Pins>& pins) const {
    Attempt attempt = {plan_};
    const auto place = [&](const std::string& call, auto choose, auto passing) {
      if (!plan_.calls.contains(call)) return;
      const std::vector<int64_t> resident = resident_during(call);
      const Fitter fitter(shards_.at(call), resident, workload_, device_);
      Layout& layout = attempt.plan.calls.at(call).layout;
      layout = (fitter.*choose)(pins.at(call), layout);
      attempt.resident = std::max(attempt.resident, std::ranges::max(resident));
      // The calls take turns, so the largest counts.
      attempt.plan.peak_bytes = std::max(attempt.plan.peak_bytes, fitter.peak(passing, layout));
    };
    place("generate", &Fitter::generate, &Memory::generate);
    place("reference", &Fitter::reference, &Memory::score);
    place("train", &Fitter::train, &Memory::train);
    return attempt;
  }

 private:
  // By shard of the call.
  [[nodiscard]] std::vector<int64_t> resident_during(const std::string& call) const {
    std::vector<int64_t> by_worker(workers_);
    const auto add = [&](const std::string& holder, int64_t (Memory::*bytes)() const) {
      const std::vector<int64_t>& mesh = plan_.calls.at(holder).mesh;
      const std::vector<Memory>& shards = shards_.at(holder);
      for (std::size_t slot = 0; slot < mesh.size(); ++slot) {
        by_worker[mesh[slot]] += (shards[slot % shards.size()].*bytes)();
      }
    };
    const auto is_present = [&](const std::string& holder) {
      return plan_.calls.contains(holder) &&
             (holder == call || !plan_.calls.at(holder).layout.offload);
    };
    // Training begins while groups are still being scored, unless it waits for the reference to
    // leave.
    const bool overlaps = call == "reference" && !plan_.calls.at(call).layout.offload;
    const bool has_state = is_present("train") || (workload_.trains && overlaps);
    const bool shares = workload_.trains && spec::can_share_weights(plan_.calls.at("generate"),
                                                                    plan_.calls.at("train"));
    if (has_state) add("train", &Memory::trained);
    if (shares ? !has_state : is_present("generate")) add("generate", &Memory::weights);
    if (is_present("reference")) add("reference", &Memory::weights);

    const std::vector<int64_t>& mesh = plan_.calls.at(call).mesh;
    std::vector<int64_t> by_shard(shards_.at(call).size());
    for (std::size_t slot = 0; slot < mesh.size(); ++slot) {
      int64_t& most = by_shard[slot % by_shard.size()];
      most = std::max(most, by_worker[mesh[slot]]);
    }
    return by_shard;
  }

  Workload workload_;
  Device device_;
  int64_t workers_;
  spec::Plan plan_;
  std::map<std::string, std::vector<Memory>> shards_;
};

std::string remedies(const Workload& workload, bool weights_fit, bool has_pins) {
  std::vector<std::string> ways;
  if (weights_fit) {
    if (has_pins) ways.emplace_back("placement: auto");
    ways.emplace_back("a lower sampling.max_new_tokens or data.max_prompt_tokens");
  }
  if (workload.trains && workload.optimizer_moments > 0) ways.emplace_back("optimizer.name: sgd");
  ways.push_back(concat("more workers, each with memory of its own, and a higher placement.",
                        workload.trains ? "train" : "generate", ".pp or tp"));
  if (workload.has_reference)
    ways.emplace_back("loss.kl: 0, or `offload: true` for reference and train");
  if (!workload.trains && !workload.bfloat16) ways.emplace_back("dtype: bfloat16");
  ways.emplace_back("a smaller model");
  return join(ways);
}

// Unless pinned, training has all workers, and the other calls are placed as it is.
spec::Plan place_calls(const spec::Model& model, const Workload& workload, int64_t workers,
                       std::map<std::string, Pins>& pins) {
  spec::Placement fallback = {.mesh = std::vector<int64_t>(workers)};
  std::iota(fallback.mesh.begin(), fallback.mesh.end(), 0);
  spec::Plan plan;
  const auto place = [&](const std::string& call) -> spec::Placement& {
    spec::Placement& placement = plan.calls[call] =
        choose_mesh(model, workers, call, pins[call], fallback);
    placement.layout.offload = pins[call].offload.value_or(false);
    return placement;
  };
  if (workload.trains) {
    fallback = place("train");
    const Pins& pinned = pins["train"];
    Layout& layout = plan.calls["train"].layout;
    layout.shard_weights = pinned.shard_weights.value_or(false);
    layout.shard_gradients = pinned.shard_gradients.value_or(layout.shard_weights);
    if (layout.shard_weights && !layout.shard_gradients) {
      throw InputError(
          "placement.train.shard_weights is true, but shard_gradients is false, and the first "
          "needs the second. Remove shard_gradients.");
    }
  }
  place("generate");
  if (workload.has_reference) place("reference");
  return plan;
}

// Ways to save memory that the user has left open, each slower than the one before. Returns whether
// there is a `step`-th.
bool economise(spec::Plan& plan, const std::map<std::string, Pins>& pins, int step) {
  if (!plan.calls.contains("train")) return false;
  Layout& train = plan.calls.at("train").layout;
  const Pins& pinned = pins.at("train");
  if (step == 0) {
    plan.calls.at("generate").layout.offload = pins.at("generate").offload.value_or(true);
  } else if (step == 1) {
    train.shard_gradients = pinned.shard_gradients.value_or(true);
  } else {
    train.shard_weights = pinned.shard_weights.value_or(train.shard_gradients);
  }
  return step <= 2;
}

}  // namespace

spec::Plan fit(const spec::Model& model, const Workload& workload, const Device& device,
               int64_t workers, std::map<std::string, Pins> pins) {
  const bool has_pins = !pins.empty();
  spec::Plan plan = place_calls(model, workload, workers, pins);
  Attempt best = Layouts(model, workload, device, workers, plan).complete(pins);
  const int64_t room = usable_bytes(device);
  for (int step = 0; best.plan.peak_bytes > room && economise(plan, pins, step); ++step) {
    Attempt attempt = Layouts(model, workload, device, workers, plan).complete(pins);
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
        ". These need less: ", remedies(workload, best.resident <= room, has_pins), "."));
  }
  return best.plan;
}

}  // namespace rollmesh::plan
