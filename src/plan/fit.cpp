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

class Fitter {
 public:
  // For a worker that holds `resident` bytes throughout.
  Fitter(const Memory& memory, const Workload& workload, const Device& device, int64_t resident)
      : workload_(workload),
        device_(device),
        memory_(memory),
        room_(static_cast<int64_t>(static_cast<double>(device.free_bytes) * usable_share) -
              resident) {}

  [[nodiscard]] bool fits(int64_t bytes) const { return bytes <= room_; }

  [[nodiscard]] Layout generate(const Pins& pins, int64_t replicas) const {
    const int64_t rows = divide_up(workload_.rows, replicas);
    const int64_t prompt = round_up(workload_.prompt_tokens, page_tokens);
    const int64_t sample = round_up(workload_.completion_tokens - 1, page_tokens);
    const int64_t least = prompt + sample;
    const int64_t whole = rows * (prompt + (workload_.samples * sample));
    const int64_t busiest = rows * std::max(workload_.prompt_tokens, workload_.samples);
    Layout layout;
    layout.cache_tokens =
        pinned_at_least(pins.cache_tokens.value_or(least), least, "generate.cache_tokens");
    // Half of the spare memory at most: the cache decides how many samples advance together.
    layout.micro_batch_tokens = pins.micro_batch_tokens.value_or(
        largest(1, std::min(busiest, device_.efficient_tokens), [&](int64_t tokens) {
          const Layout trial = {.micro_batch_tokens = tokens, .cache_tokens = layout.cache_tokens};
          return fits(memory_.generate(trial) + memory_.pass(tokens));
        }));
    if (!pins.cache_tokens) {
      layout.cache_tokens =
          page_tokens * largest(least / page_tokens, whole / page_tokens, [&](int64_t pages) {
            return fits(memory_.generate({.micro_batch_tokens = layout.micro_batch_tokens,
                                          .cache_tokens = pages * page_tokens}));
          });
    }
    return layout;
  }

  [[nodiscard]] Layout reference(const Pins& pins) const {
    return {.micro_batch_tokens = micro_batch("reference", pins, [&](int64_t tokens) {
              return fits(memory_.score({.micro_batch_tokens = tokens}));
            })};
  }

  [[nodiscard]] Layout train(const Pins& pins) const {
    const auto widest = [&](bool recompute) {
      const int64_t tokens = micro_batch("train", pins, [&](int64_t trial) {
        return fits(memory_.train({.micro_batch_tokens = trial, .recompute = recompute}));
      });
      return Layout{.micro_batch_tokens = tokens, .recompute = recompute};
    };
    if (pins.recompute) return widest(*pins.recompute);
    const Layout stored = widest(false);
    return fits(memory_.train(stored)) ? stored : widest(true);
  }

 private:
  // As many tokens as fit and make the kernels faster. Cutting a group costs no arithmetic.
  template <class Test>
  [[nodiscard]] int64_t micro_batch(const std::string& call, const Pins& pins,
                                    const Test& passes) const {
    const int64_t least = workload_.packed_tokens(1);
    if (pins.micro_batch_tokens) {
      return pinned_at_least(*pins.micro_batch_tokens, least, call + ".micro_batch_tokens");
    }
    const int64_t step = workload_.rows * workload_.packed_tokens(workload_.samples);
    return largest(least, std::min(workload_.prompt_tokens + device_.efficient_tokens, step),
                   passes);
  }

  Workload workload_;
  Device device_;
  Memory memory_;
  int64_t room_;
};

std::string remedies(const Workload& workload, bool weights_fit, bool has_pins) {
  std::vector<std::string> ways;
  if (weights_fit) {
    if (has_pins) ways.emplace_back("placement: auto");
    ways.emplace_back("a lower sampling.max_new_tokens or data.max_prompt_tokens");
  }
  if (workload.trains && workload.optimizer_moments > 0) ways.emplace_back("optimizer.name: sgd");
  if (workload.trains) ways.emplace_back("more workers, each with memory of its own");
  if (workload.has_reference) ways.emplace_back("loss.kl: 0");
  if (!workload.trains && !workload.bfloat16) ways.emplace_back("dtype: bfloat16");
  ways.emplace_back("a smaller model");
  return join(ways);
}

using Mesh = std::vector<int64_t>;

bool has(const Mesh& mesh, int64_t worker) { return std::ranges::count(mesh, worker) > 0; }

Mesh check_mesh(const std::string& call, Mesh mesh, int64_t workers) {
  for (const int64_t worker : mesh) {
    if (worker < 0 || worker >= workers) {
      throw InputError(concat(
          "placement.", call, " needs worker ", worker, ", but the run's last is worker ",
          workers - 1, ". Raise `workers`, change that placement, or set `placement: auto`."));
    }
    if (std::ranges::count(mesh, worker) > 1) {
      throw InputError(
          concat("placement.", call, ".workers names worker ", worker, " twice. Name it once."));
    }
  }
  return mesh;
}

// Unless pinned, training has all workers, and the other calls have those of training.
std::map<std::string, Mesh> choose_meshes(const Workload& workload, int64_t workers,
                                          std::map<std::string, Pins>& pins) {
  if (!workload.trains) pins.erase("train");
  Mesh all(workers);
  std::iota(all.begin(), all.end(), 0);
  const Mesh trainers = check_mesh("train", pins["train"].workers.value_or(all), workers);
  std::map<std::string, Mesh> meshes;
  meshes["generate"] = check_mesh("generate", pins["generate"].workers.value_or(trainers), workers);
  if (!workload.trains) return meshes;
  meshes["train"] = trainers;
  if (workload.has_reference) {
    meshes["reference"] =
        check_mesh("reference", pins["reference"].workers.value_or(trainers), workers);
  }
  for (const int64_t worker : meshes["generate"]) {
    if (has(trainers, worker)) continue;
    throw InputError(
        concat("placement.generate has worker ", worker, ", but placement.train does ",
               "not, and generation reads the weights that training holds. Add it there."));
  }
  return meshes;
}

struct Attempt {
  spec::Plan plan;
  int64_t resident = 0;
  bool fits = false;
  bool weights_fit = false;
};

// Every worker is taken to be as full as the fullest.
Attempt lay_out(const spec::Model& model, const Workload& workload, const Device& device,
                const std::map<std::string, Mesh>& meshes, std::map<std::string, Pins>& pins,
                bool shard_gradients) {
  const Mesh& policy = meshes.at(workload.trains ? "train" : "generate");
  const Memory memory(model, workload, device, std::ssize(policy));
  Attempt attempt = {.resident = memory.policy(shard_gradients)};
  if (workload.has_reference &&
      std::ranges::find_first_of(policy, meshes.at("reference")) != policy.end()) {
    attempt.resident += memory.reference();
  }
  const Fitter fitter(memory, workload, device, attempt.resident);
  int64_t passing = 0;  // the calls take turns, so the largest counts
  const auto place = [&](const std::string& call, Layout layout, auto bytes) {
    layout.dp = std::ssize(meshes.at(call));
    attempt.plan.calls[call] = {meshes.at(call), layout};
    passing = std::max(passing, (memory.*bytes)(layout));
  };
  place("generate", fitter.generate(pins["generate"], std::ssize(meshes.at("generate"))),
        &Memory::generate);
  if (workload.has_reference)
    place("reference", fitter.reference(pins["reference"]), &Memory::score);
  if (workload.trains) {
    Layout layout = fitter.train(pins["train"]);
    layout.shard_gradients = shard_gradients;
    place("train", layout, &Memory::train);
  }
  attempt.plan.peak_bytes = attempt.resident + passing;
  attempt.fits = fitter.fits(passing);
  attempt.weights_fit = fitter.fits(0);
  return attempt;
}

}  // namespace

spec::Plan fit(const spec::Model& model, const Workload& workload, const Device& device,
               int64_t workers, std::map<std::string, Pins> pins) {
  const bool has_pins = !pins.empty();
  const std::map<std::string, Mesh> meshes = choose_meshes(workload, workers, pins);
  const std::optional<bool> pinned = pins["train"].shard_gradients;
  Attempt best = lay_out(model, workload, device, meshes, pins, pinned.value_or(false));
  // Sharded gradients travel after every pass, so they are the last resort.
  if (!best.fits && !pinned) {
    const Attempt sharded = lay_out(model, workload, device, meshes, pins, true);
    if (sharded.resident < best.resident) best = sharded;
  }
  if (!best.fits) {
    throw InputError(concat(
        "this run needs ", show_bytes(static_cast<double>(best.plan.peak_bytes) / usable_share),
        " of free memory", workers > 1 ? " per worker (" : " (",
        show_bytes(static_cast<double>(best.resident)),
        " of it for weights and their training state), but ",
        workers > 1 ? "one has " : "the device has ",
        show_bytes(static_cast<double>(device.free_bytes)),
        ". These need less: ", remedies(workload, best.weights_fit, has_pins), "."));
  }
  return best.plan;
}

}  // namespace rollmesh::plan
