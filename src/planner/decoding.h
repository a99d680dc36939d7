#pragma once

#include <array>

#include "planner/cost_model.h"

namespace rollmesh::planner {

// The spread of answers' lengths: log-normal, and cut off at the longest.
class LengthDistribution {
 public:
  static constexpr int slices = 24;

  struct Slice {
    double position;  // its middle, in tokens
    double width;
    double alive;  // the share of answers that reach it
  };

  LengthDistribution(double mean, double longest);

  [[nodiscard]] double mean() const { return mean_; }
  [[nodiscard]] const std::array<Slice, slices>& list() const { return slices_; }

 private:
  double mean_;
  std::array<Slice, slices> slices_ = {};
};

// The expected length of the longest of that many, less its first token.
double count_rounds(const LengthDistribution& lengths, double answers);

// A batch on one of several replicas.
struct DecodeBatch {
  double rows = 1;
  double samples = 1;  // which share their row's prompt
  double prompt_tokens = 1;
  double cache_tokens = 1;
  double pass_tokens = 1;  // the most
  double replicas = 1;
};

struct DecodeTime {
  static constexpr int parts = 4;

  double seconds = 0;  // on the slowest replica
  // When the first quarter of the rows is complete, then the first half, and so on.
  std::array<double, parts> ready = {};
};

// Follows the batch from position to position, as answers end and contexts grow.
DecodeTime decode(const CostModel& cost, const DecodeBatch& batch,
                  const LengthDistribution& lengths);

}  // namespace rollmesh::planner
