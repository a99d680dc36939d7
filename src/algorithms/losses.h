#pragma once

#include "algorithms/kl_estimator.h"
#include "base/json.h"
#include "train/loss.h"

namespace rollmesh::algorithms {

enum class LossKind {
  // Of sampled tokens and their advantages:
  clipped,  // PPO's ratio, per token
  gspo,     // one ratio per sample
  cispo,    // the clipped ratio weighs the log-probability
  value,    // a critic's
  // Of given tokens:
  likelihood,
  weighted,  // minus each log-probability times its advantage, summed over the update
  // Of pairs:
  sigmoid,
  ipo,
  ranking,  // Bradley-Terry, on a scalar head
};

// docs/reference/maths.md has the formulas. Each kind reads only its own fields.
struct LossConfig {
  LossKind kind = LossKind::clipped;
  train::Aggregation aggregation = train::Aggregation::token_mean;
  double scale = 1;
  double clip_low = 0.2;  // a critic's clip, too
  double clip_high = 0.2;
  double clip_dual = 0;  // 0 is off
  // Above 0, samples may be stale: the ratio is taken against the weights that train, and the
  // importance weight of the sampler's is cut off here.
  double max_weight = 0;
  double kl = 0;
  KlEstimator divergence = KlEstimator::k3;
  double entropy = 0;
  double beta = 0.1;
};

Json describe(const LossConfig& objective);
std::unique_ptr<train::Loss> make_loss(const Json& description);

}  // namespace rollmesh::algorithms
