#pragma once

#include <optional>

#include "schema/blocks/mlp_spec.h"

namespace rollmesh::schema {

// Chooses each token's experts and their weights, from one logit per expert. Every tensor-parallel
// rank holds the whole router, and LoRA leaves it frozen.
struct RouterSpec {
  std::string module;
  std::string original_module = {};  // its name in the original format, if that is another
  bool has_bias = false;
  bool keeps_float32 = false;  // see `ParamSpec::keeps_float32`
  // Whether an expert's score is the sigmoid of its logit. Otherwise the scores are a softmax.
  bool is_sigmoid = false;
  // Whether the chosen scores are divided by their sum. With a softmax, that is the same as taking
  // the softmax of the chosen logits.
  bool renormalizes = true;
  double scale = 1;  // multiplies the weights
  // A sigmoid router may divide the experts into `groups` equal runs. It then chooses only from the
  // `top_groups` runs whose two best scores have the largest sums.
  int64_t groups = 1;
  int64_t top_groups = 1;
  // The name of a buffer that a sigmoid router adds to the scores by which it chooses, but not to
  // the weights.
  std::optional<std::string> selection_bias = {};
  // The name of a vector that multiplies each expert's weight.
  std::optional<std::string> expert_scales = {};
  // The name of the gain of the router's own RMS norm, whose output is divided by sqrt(hidden).
  std::optional<std::string> norm_gain = {};
  double norm_epsilon = 0;

  [[nodiscard]] std::vector<ParamSpec> params(int64_t hidden, int64_t experts,
                                              ParamSite site) const;
};

// An MLP that computes every token, and whose output is added to that of the routed experts.
struct SharedExpertSpec {
  MlpSpec mlp;
  // A linear layer with one output, whose sigmoid multiplies the MLP's output. The MLP's down
  // projection must then have no bias.
  std::optional<std::string> gate = {};
  std::optional<NormSpec> input_norm = {};
  std::optional<NormSpec> output_norm = {};

  // The gate, as a router with one expert.
  [[nodiscard]] std::optional<RouterSpec> gate_router() const;
};

// gpt-oss's activation: gate * sigmoid(alpha * gate) * (up + 1), where the gate is at most `limit`
// and up lies within +-limit. The gate and up projections alternate row by row.
struct ClampedSwiGlu {
  double alpha = 0;
  double limit = 0;
};

// A mixture of experts. A router chooses `top_k` of the gated MLPs for each token, and the block
// returns the weighted sum of their outputs. No token is ever dropped. Tensor parallelism divides
// the features of every expert.
struct ExpertsSpec {
  // The positions of the block's activations in its footprint. The input of `output_norm` follows
  // if there is one. Those of the shared expert come last: the input of its activation function,
  // then its gate's logit and the input of its output norm, if it has them.
  enum Activation : std::uint8_t {
    logits,    // the router's, from which the backward pass finds the routes again
    expanded,  // the input of the activation function, for each of the token's experts
    routed_output,
  };

  int64_t hidden = 0;
  int64_t intermediate = 0;  // of one expert
  int64_t experts = 0;
  int64_t top_k = 0;
  RouterSpec router;
  std::string module;  // holds the stacked weights gate_up_proj and down_proj
  // See `ParamSpec::original_names`.
  std::vector<std::string> original_up = {};
  std::vector<std::string> original_down = {};
  ActivationFunction activation = ActivationFunction::silu;
  bool has_bias = false;
  bool transposed = false;                    // an expert's weights are stored as [inputs, outputs]
  std::optional<ClampedSwiGlu> clamped = {};  // replaces `activation`
  std::optional<SharedExpertSpec> shared = {};
  // Norms around the routed experts alone. The router and the shared expert read the block's input.
  std::optional<NormSpec> input_norm = {};
  std::optional<NormSpec> output_norm = {};

  [[nodiscard]] SplitDim features() const { return SplitDim::features(intermediate); }
  // The two linear layers of one expert.
  [[nodiscard]] LinearSpec up_linear() const;
  [[nodiscard]] LinearSpec down_linear() const;

  // The linear layers of the shared expert.
  [[nodiscard]] std::vector<LinearSpec> linears() const {
    return shared ? shared->mlp.linears() : std::vector<LinearSpec>();
  }
  [[nodiscard]] std::vector<ParamSpec> params(ParamSite site) const;
  [[nodiscard]] static std::optional<StateSpec> state() { return std::nullopt; }
  [[nodiscard]] BlockFootprint footprint(Coordinate tp) const;
};

}  // namespace rollmesh::schema
