#pragma once

#include "algorithms/kl_estimator.h"
#include "base/json.h"
#include "train/loss.h"

namespace rollmesh::algorithms {

enum class LossKind {
  // Losses on sampled tokens and their advantages:
  clipped,   // PPO's clipped surrogate, with an importance ratio for each token
  gspo,      // the clipped surrogate, with one importance ratio for each sample
  cispo,     // REINFORCE, weighted by the clipped importance ratio
  sequence,  // the clipped surrogate, with the ratio of the whole sample's probabilities
  sapo,      // a sigmoid of the ratio in place of the clip
  value,     // the critic's clipped squared error
  // Losses on tokens that the caller supplies:
  likelihood,  // cross-entropy, for SFT
  dft,         // cross-entropy, weighted by each token's probability
  weighted,    // minus each log-probability times its advantage, summed over the update
  // Losses on preference pairs, which are sums of `PairTerm`s:
  preference,  // DPO and its variants
  ranking,     // on a scalar head
};

enum class PairTerm {
  sigmoid,  // DPO, or Bradley-Terry on a scalar head
  sigmoid_norm,
  hinge,
  ipo,
  robust,
  exo_pair,
  nca_pair,
  bco_pair,
  sppo_hard,
  apo_zero,
  apo_down,
  discopop,
  sft,
  center,  // keeps the sum of a scalar head's two outputs near 0
};

// The settings of a loss. Each kind of loss ignores the fields that do not apply to it.
// docs/reference/maths.md has the formulas.
struct LossConfig {
  LossKind kind = LossKind::clipped;
  train::Aggregation aggregation = train::Aggregation::token_mean;
  double scale = 1;
  // The importance ratio is clipped to [1 - clip_low, 1 + clip_high]. The value loss instead clips
  // the critic's value to within `clip_low` of its old value, in both directions.
  double clip_low = 0.2;
  double clip_high = 0.2;
  // Dual-clip PPO's limit on the ratio for negative advantages. 0 turns it off.
  double clip_dual = 0;
  // Above 0 in a run that trains on stale samples. Truncated importance sampling then replaces
  // PPO's clipping: the ratio of the trainer's probability to the sampler's weights the loss, and
  // is capped at this value. CISPO keeps its own clipped weight instead.
  double max_weight = 0;
  double kl = 0;  // the coefficient of the KL penalty in the loss
  KlEstimator kl_estimator = KlEstimator::k3;
  double entropy = 0;          // the coefficient of the entropy bonus
  double beta = 0.1;           // for `preference`
  double balancing = 0;        // the coefficient of the experts' balancing loss, with any kind
  bool masks_cut_off = false;  // samples that reached the length limit have no loss
  // SAPO's temperatures, for positive advantages and for the others.
  double sapo_positive = 1;
  double sapo_negative = 1.05;
  double distillation = 0;  // the coefficient of `divergence`, in the losses on sampled tokens
  model::Divergence divergence = {};
  std::vector<std::pair<PairTerm, double>> terms = {{PairTerm::sigmoid, 1}};  // with their weights
  double label_smoothing = 0;  // for `robust` and `exo_pair`
  double discopop_tau = 0.05;
  bool has_other_reference = false;  // see `train::Loss`
};

// A loss travels to the workers as JSON, from which `make_loss` rebuilds it.
Json describe(const LossConfig& config);
std::unique_ptr<train::Loss> make_loss(const Json& description);

}  // namespace rollmesh::algorithms
