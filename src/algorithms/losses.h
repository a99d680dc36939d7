#pragma once

#include "algorithms/kl_estimator.h"
#include "base/json.h"
#include "train/loss.h"

namespace rollmesh::algorithms {

enum class LossKind {
  // Losses on sampled tokens and their advantages:
  clipped,  // PPO's clipped surrogate, with an importance ratio for each token
  gspo,     // the clipped surrogate, with one importance ratio for each sample
  cispo,    // REINFORCE, weighted by the clipped importance ratio
  value,    // the critic's clipped squared error
  // Losses on tokens that the caller supplies:
  likelihood,  // cross-entropy, for SFT
  weighted,    // minus each log-probability times its advantage, summed over the update
  // Losses on preference pairs:
  sigmoid,  // DPO
  ipo,
  ranking,  // Bradley-Terry, on a scalar head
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
  double entropy = 0;    // the coefficient of the entropy bonus
  double beta = 0.1;     // for DPO and IPO
  double balancing = 0;  // the coefficient of the experts' balancing loss, with any kind
};

// A loss travels to the workers as JSON, from which `make_loss` rebuilds it.
Json describe(const LossConfig& config);
std::unique_ptr<train::Loss> make_loss(const Json& description);

}  // namespace rollmesh::algorithms
