#pragma once

#include <vector>

#include "base/integers.h"

// The plain values that kernels take beside tensors.
namespace rollmesh::kernels {

struct NormOptions {
  bool centered = false;  // layer norm; otherwise RMS norm
  float epsilon = 0;
};

// x * sigmoid(linear * x + cubic * x^3), which covers SiLU and GELU's tanh form. If gated, a row
// is [x | y] and the result is multiplied by y.
struct ActivationOptions {
  float linear = 1;
  float cubic = 0;
  bool gated = false;
};

// Consecutive tokens of one sequence, and where all of that sequence's keys are.
struct Segment {
  Range queries;            // rows of the batch; they are the sequence's last tokens
  std::vector<Range> keys;  // slots of the KV tensors, in order of position from 0

  [[nodiscard]] int64_t length() const;
  [[nodiscard]] int64_t first_position() const { return length() - queries.size; }
  bool operator==(const Segment&) const = default;
  // Of that many of its last positions.
  [[nodiscard]] std::vector<int64_t> last_slots(int64_t count) const;
};

struct Truncation {
  int64_t top_k = 0;  // 0 is off
  double top_p = 1;

  [[nodiscard]] bool is_on() const { return top_k > 0 || top_p < 1; }
  bool operator==(const Truncation&) const = default;
};

// One optimiser step: weight = weight * decay - rate * direction. The direction is the scaled
// gradient for SGD, and mean / (sqrt(square) * square_scale + epsilon) for Adam.
struct OptimizerStep {
  float gradient_scale = 1;
  float decay = 1;
  float rate = 0;
  float mean_weight = 0;    // 1 - beta1
  float square_weight = 0;  // 1 - beta2
  float square_scale = 1;
  float epsilon = 0;
};

}  // namespace rollmesh::kernels
