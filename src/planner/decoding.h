#pragma once

#include <array>
#include <optional>

#include "planner/cost_model.h"

namespace rollmesh::planner {

// The distribution of completion lengths: a log-normal one that is truncated at `longest`, and then
// has the given mean and standard deviation, in tokens. Without `stddev`, it has a usual spread.
class LengthDistribution {
 public:
  static constexpr int slices = 24;

  // A range of token positions in a completion.
  struct Slice {
    double position;  // the middle of the range
    double width;     // in tokens
    double alive;     // the fraction of completions that are long enough to reach `position`
  };

  LengthDistribution(double mean, double longest, std::optional<double> stddev = std::nullopt);

  [[nodiscard]] double mean() const { return mean_; }
  [[nodiscard]] double stddev() const { return stddev_; }
  [[nodiscard]] const std::array<Slice, slices>& list_slices() const { return slices_; }

 private:
  // Fills the slices and `stddev_` for this deviation of the length's logarithm.
  void fit_mean(double log_deviation, double longest);

  double mean_;
  double stddev_ = 0;
  std::array<Slice, slices> slices_ = {};
};

// How far the largest of `count` numbers is expected to exceed their mean, if they are spread
// evenly over a range of `width`.
inline double expect_excess(double width, double count) {
  return width * (count - 1) / (2 * (count + 1));
}

// The expected number of decode steps until the longest of `completions` has ended. A completion's
// first token comes from the prefill, and is not counted.
double count_decode_steps(const LengthDistribution& lengths, double completions);

// The part of a batch that one data-parallel replica generates.
struct DecodeBatch {
  double rows = 1;
  double samples = 1;  // samples per row, which share the row's prompt
  double prompt_tokens = 1;
  double cache_tokens = 1;  // the capacity of the KV cache
  double pass_tokens = 1;   // the most tokens in one forward pass
  double replicas = 1;
  double samples_per_prompt_read = DeviceSpec().samples_per_prompt_read;
  double max_sequences = std::numeric_limits<double>::infinity();  // as the state slots allow
};

struct DecodeTime {
  static constexpr int parts = 4;

  double seconds = 0;  // until the slowest replica has finished
  // The times at which a quarter, a half, three quarters and all of the rows are complete.
  std::array<double, parts> ready = {};

  // Adds work that is spread over the whole generation.
  void lengthen(double more) {
    for (double& time : ready) time *= 1 + (more / seconds);
    seconds += more;
  }
};

// Predicts the time to prefill and decode a batch. It sums over token positions, because the batch
// shrinks as completions end, while the remaining contexts grow.
DecodeTime time_generation(const CostModel& cost, const DecodeBatch& batch,
                           const LengthDistribution& lengths);

}  // namespace rollmesh::planner
