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

// docs/reference/maths.md has the formulas. Each kind reads only its own fields.
struct LossConfig {
  LossKind kind = LossKind::clipped;
  train::Aggregation aggregation = train::Aggregation::token_mean;
  double scale = 1;
  double clip_low = 0.2;  // the value loss uses this as its clip range
  double clip_high = 0.2;
  double clip_dual =
      0;  // dual-clip PPO's limit on the ratio for negative advantages; 0 turns it off
  // Above 0, the loss is for stale samples. Truncated importance sampling then replaces PPO's
  // clipping: each token's ratio of the trainer's probability to the sampler's is capped at this
  // value.
  double max_weight = 0;
  double kl = 0;  // the coefficient of the KL penalty in the loss
  KlEstimator kl_estimator = KlEstimator::k3;
  double entropy = 0;  // the coefficient of the entropy bonus
  double beta = 0.1;   // for DPO and IPO
};

// A loss travels to the workers as JSON, from which `make_loss` rebuilds it.
Json describe(const LossConfig& config);
std::unique_ptr<train::Loss> make_loss(const Json& description);

}  // namespace rollmesh::algorithms
