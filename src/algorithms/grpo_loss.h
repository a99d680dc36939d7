#pragma once

#include "train/loss.h"

namespace rollmesh::algorithms {

// Sets each sample's advantage to (reward - mean) / (sample standard deviation + 1e-6), over those
// that have a reward. It is exactly 0 for the others, and where all rewards are equal.
void assign_advantages(spec::Group& group);

struct GrpoObjective {
  train::Aggregation aggregation = train::Aggregation::token_mean;
  double clip_low = 0;
  double clip_high = 0;
  double kl = 0;
};

// The clipped ratio loss, plus `kl` times the k3 estimate of the divergence from the reference.
class GrpoLoss final : public train::Loss {
 public:
  explicit GrpoLoss(const GrpoObjective& objective) : objective_(objective) {}

  [[nodiscard]] Json describe() const override;
  [[nodiscard]] train::Aggregation aggregation() const override { return objective_.aggregation; }
  [[nodiscard]] train::Part part_of(const spec::Sample& sample) const override;
  [[nodiscard]] train::TokenLoss at(const spec::Sample& sample, int64_t index,
                                    double log_prob) const override;

 private:
  GrpoObjective objective_;
};

// The loss that described itself so.
std::unique_ptr<train::Loss> make_loss(const Json& description);

}  // namespace rollmesh::algorithms
