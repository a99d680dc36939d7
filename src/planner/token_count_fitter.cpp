#include "planner/token_count_fitter.h"

#include <algorithm>

#include "base/error.h"

namespace rollmesh::planner {
namespace {

using schema::CallOptions;
using schema::page_tokens;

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

}  // namespace

void fit_token_counts(PlacedCall& placed, const Workload& workload, int64_t other_bytes) {
  TokenCountFitter(placed, workload, other_bytes).fit();
}

void fit_largest_token_counts(PlacedCall& placed, const Workload& workload) {
  TokenCountFitter(placed, workload, 0).fit_upper_limits();
}

}  // namespace rollmesh::planner
