#pragma once

#include <vector>

#include "base/integers.h"

// The kernels' arguments that are not tensors. The SIMD code includes this header, so it must not
// depend on ATen.
namespace rollmesh::kernels {

struct NormOptions {
  bool centered = false;  // true for LayerNorm, which subtracts the mean; false for RMSNorm
  float epsilon = 0;
  float weight_offset = 0;  // added to the weight, for models that store it less 1
  bool may_round = false;   // only bfloat16 matmuls read the result, so it may be bfloat16 too

  bool operator==(const NormOptions&) const = default;
};

// Describes the activation x * sigmoid(linear * x + cubic * x^3), which covers SiLU and the tanh
// form of GELU. If `gated`, each input row is [gate | up], and the result is activation(gate) * up.
struct ActivationOptions {
  float linear = 1;
  float cubic = 0;
  bool gated = false;
  // If not 0, a gated activation is gpt-oss's instead. Gates and ups alternate along the row, the
  // gate is at most `limit`, and up is clamped to +-limit. The result is
  // activation(gate) * (up + 1).
  float limit = 0;
};

inline constexpr int64_t no_state = -1;

// Where a segment finds and leaves the state that recurrent blocks keep for its sequence. The slots
// may differ, so many segments can start from one state, which then stays as it is. A batch's
// segments take effect in order: a segment may start from a slot that an earlier one ends in.
struct StateSlots {
  int64_t from = no_state;  // `no_state` at the start of a sequence
  int64_t to = no_state;    // `no_state` if nothing continues the segment

  bool operator==(const StateSlots&) const = default;
};

// How a router turns a token's logits into `top_k` experts and their weights. See
// `schema::RouterSpec` for the meaning of each field.
struct RouterOptions {
  int64_t top_k = 1;
  bool is_sigmoid = false;
  bool renormalizes = true;
  float scale = 1;
  int64_t groups = 1;
  int64_t top_groups = 1;
};

// Added to the sum by which a router divides its chosen scores, since sigmoids may all be 0.
inline constexpr float router_epsilon = 1e-20F;

// One sequence's part of a packed batch: its query tokens, and the KV cache slots of all its tokens
// so far, the queries included.
struct Segment {
  Range queries;            // rows of the batch, which hold the sequence's last tokens
  std::vector<Range> keys;  // runs of KV cache slots, in order of position from 0
  StateSlots state = {};
  // Whether each query also attends to the later ones. A sliding window still limits how far back
  // it sees.
  bool is_bidirectional = false;

  // The number of tokens in the whole sequence.
  [[nodiscard]] int64_t length() const;
  // The position of the first query in the sequence.
  [[nodiscard]] int64_t first_position() const { return length() - queries.size; }
  bool operator==(const Segment&) const = default;
  // The KV cache slots of the sequence's last `count` tokens, in order of position.
  [[nodiscard]] std::vector<int64_t> last_slots(int64_t count) const;
};

// The most tokens that a causal convolution may span.
inline constexpr int64_t max_conv_taps = 8;

// The backward pass of the delta rule saves the state after every so many tokens.
inline constexpr int64_t state_checkpoint_tokens = 64;

// The top-k and top-p filters of sampling. The defaults keep every token.
struct Truncation {
  int64_t top_k = 0;  // 0 disables top-k
  double top_p = 1;

  [[nodiscard]] bool is_on() const { return top_k > 0 || top_p < 1; }
  bool operator==(const Truncation&) const = default;
};

// The scalars of one optimiser step: weight = weight * decay_factor - step_size * direction. For
// SGD the direction is gradient * gradient_scale. For Adam that product updates the moments, and
// the direction is exp_avg / (sqrt(exp_avg_sq) * denominator_scale + epsilon). The caller folds
// Adam's bias corrections into `step_size` and `denominator_scale`.
struct OptimizerStep {
  float gradient_scale = 1;
  float decay_factor = 1;
  float step_size = 0;
  float one_minus_beta1 = 0;
  float one_minus_beta2 = 0;
  float denominator_scale = 1;
  float epsilon = 0;
};

}  // namespace rollmesh::kernels
