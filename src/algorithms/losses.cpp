#include "algorithms/losses.h"

#include <algorithm>

namespace rollmesh::algorithms {

ROLLMESH_JSON(LossConfig, kind, aggregation, scale, clip_low, clip_high, clip_dual, max_weight, kl,
              kl_estimator, entropy, beta, balancing)

namespace {

using train::Aggregation;
using train::LossInput;
using train::LossScope;
using train::Participation;
using train::TokenLoss;

bool has_advantage(const schema::Sample& sample) {
  return sample.advantage != 0 ||
         std::ranges::any_of(sample.advantages, [](float each) { return each != 0; });
}

class PolicyLoss final : public train::Loss {
 public:
  explicit PolicyLoss(const LossConfig& config) : config_(config) {}

  [[nodiscard]] Aggregation aggregation() const override { return config_.aggregation; }
  [[nodiscard]] LossScope scope() const override {
    return config_.kind == LossKind::gspo ? LossScope::sample : LossScope::token;
  }
  [[nodiscard]] bool reads_entropy() const override { return config_.entropy != 0; }
  [[nodiscard]] const char* flag_metric() const override { return "clipped"; }

  [[nodiscard]] Participation participation(const schema::Sample& sample) const override {
    if (!sample.reward) return Participation::none;
    return has_advantage(sample) || config_.kl > 0 || reads_entropy() ? Participation::trained
                                                                      : Participation::counted;
  }

  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    TokenLoss loss = surrogate(token);
    if (config_.kl > 0) {
      // With stale samples, the weights being trained count as the old policy, so this ratio is 1.
      const double ratio = config_.max_weight > 0 ? 1 : std::exp(token.output - token.old);
      const auto [value, grad] =
          estimate_kl(config_.kl_estimator, token.output, token.reference, ratio);
      loss.value += config_.kl * value;
      loss.grad += config_.kl * grad;
    }
    const double scale = config_.scale;
    return {scale * (loss.value - (config_.entropy * token.entropy)), scale * loss.grad,
            -scale * config_.entropy, loss.flag};
  }

 private:
  // Returns the policy-gradient term as {value, grad, entropy_grad, whether it was clipped}. The
  // ratio is its own derivative with respect to the log-probability, so the term -advantage * ratio
  // has `grad` equal to `value`. A term that PPO clips is constant, and has a `grad` of 0.
  [[nodiscard]] TokenLoss surrogate(const LossInput& token) const {
    const train::SampleSums& sums = token.sums();
    const double advantage = token.sample.advantage_at(token.index);
    // GSPO's ratio has the derivative ratio / n by each of a sample's n log-probabilities, and it
    // appears in all n token losses. The gradient is therefore the same as for a per-token ratio.
    const double ratio =
        std::exp(config_.kind == LossKind::gspo ? (sums.output - sums.old) / sums.tokens
                                                : token.output - token.old);
    const double clipped = std::clamp(ratio, 1 - config_.clip_low, 1 + config_.clip_high);
    if (config_.kind == LossKind::cispo) {
      return {-advantage * clipped * token.output, -advantage * clipped, 0, clipped != ratio};
    }
    // Stale samples use truncated importance sampling in place of PPO's clipping. The capped ratio
    // is a constant weight on the policy gradient, so a capped token still has a gradient.
    if (config_.max_weight > 0) {
      const double weighted = -advantage * std::min(ratio, config_.max_weight);
      return {weighted, weighted, 0, ratio > config_.max_weight};
    }
    const double unclipped = -advantage * ratio;
    if (-advantage * clipped > unclipped) return {-advantage * clipped, 0, 0, true};
    if (advantage < 0 && config_.clip_dual > 0 && ratio > config_.clip_dual) {
      return {-advantage * config_.clip_dual, 0, 0, true};
    }
    return {unclipped, unclipped, 0, false};
  }

  LossConfig config_;
};

class ValueLoss final : public train::Loss {
 public:
  explicit ValueLoss(const LossConfig& config) : config_(config) {}

  [[nodiscard]] Aggregation aggregation() const override { return config_.aggregation; }
  [[nodiscard]] const char* flag_metric() const override { return "clipped"; }
  [[nodiscard]] Participation participation(const schema::Sample& sample) const override {
    return sample.reward ? Participation::trained : Participation::none;
  }

  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    // PPO's value clip is symmetric, so `clip_low` is its range on both sides of the old value.
    const double old = token.old;
    const double target = token.sample.returns[token.index];
    const double error = token.output - target;
    const double clipped =
        std::clamp(token.output, old - config_.clip_low, old + config_.clip_low) - target;
    const double scale = config_.scale;
    if (std::abs(clipped) > std::abs(error)) return {scale * clipped * clipped / 2, 0, 0, true};
    return {scale * error * error / 2, scale * error, 0, false};
  }

 private:
  LossConfig config_;
};

class LikelihoodLoss final : public train::Loss {
 public:
  explicit LikelihoodLoss(const LossConfig& config) : config_(config) {}

  [[nodiscard]] Aggregation aggregation() const override { return config_.aggregation; }
  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    return {-config_.scale * token.output, -config_.scale};
  }

 private:
  LossConfig config_;
};

class WeightedLoss final : public train::Loss {
 public:
  [[nodiscard]] Aggregation aggregation() const override { return Aggregation::sum; }
  [[nodiscard]] Participation participation(const schema::Sample& sample) const override {
    return has_advantage(sample) ? Participation::trained : Participation::counted;
  }

  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    const double weight = token.sample.advantage_at(token.index);
    return {-weight * token.output, -weight};
  }
};

// DPO, IPO and Bradley-Terry. Both samples of a pair report the pair's loss on their last token, so
// the mean over samples equals the mean over pairs.
class PairLoss final : public train::Loss {
 public:
  explicit PairLoss(const LossConfig& config)
      : kind_(config.kind), beta_(kind_ == LossKind::ranking ? 1 : config.beta) {}

  [[nodiscard]] Aggregation aggregation() const override { return Aggregation::seq_mean_token_sum; }
  [[nodiscard]] LossScope scope() const override { return LossScope::group; }
  [[nodiscard]] const char* flag_metric() const override { return "accuracy"; }

  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    const auto divisor = [&](const train::SampleSums& sums) {
      return kind_ == LossKind::ipo ? sums.tokens : 1;
    };
    const auto implicit_reward = [&](const train::SampleSums& sums) {
      return (sums.output - sums.reference) / divisor(sums);
    };
    const double margin = implicit_reward(token.group[0]) - implicit_reward(token.group[1]);
    const auto [value, grad] = loss_at(margin);
    // The chosen sample is at position 0. The factor is 2 because both samples report the loss.
    TokenLoss loss = {.grad = (token.position == 0 ? 2 : -2) * grad / divisor(token.sums())};
    if (token.index == token.sums().last) {
      loss.value = value;
      loss.flag = margin > 0;
    }
    return loss;
  }

 private:
  // Returns the pair's loss and its derivative with respect to the margin.
  [[nodiscard]] std::pair<double, double> loss_at(double margin) const {
    if (kind_ == LossKind::ipo) {
      const double error = margin - (1 / (2 * beta_));
      return {error * error, 2 * error};
    }
    const double logit = beta_ * margin;
    // The loss is -log(sigmoid(logit)), in a form that does not overflow.
    return {std::max(0.0, -logit) + std::log1p(std::exp(-std::abs(logit))),
            -beta_ / (1 + std::exp(logit))};
  }

  LossKind kind_;
  double beta_;
};

std::unique_ptr<train::Loss> make_loss_of_kind(const LossConfig& config) {
  switch (config.kind) {
    case LossKind::clipped:
    case LossKind::gspo:
    case LossKind::cispo:
      return std::make_unique<PolicyLoss>(config);
    case LossKind::value:
      return std::make_unique<ValueLoss>(config);
    case LossKind::likelihood:
      return std::make_unique<LikelihoodLoss>(config);
    case LossKind::weighted:
      return std::make_unique<WeightedLoss>();
    case LossKind::sigmoid:
    case LossKind::ipo:
    case LossKind::ranking:
      return std::make_unique<PairLoss>(config);
  }
  throw std::invalid_argument("a loss has an unknown kind: " + Json(config.kind).dump());
}

}  // namespace

Json describe(const LossConfig& config) { return config; }

std::unique_ptr<train::Loss> make_loss(const Json& description) {
  const LossConfig config = description;
  std::unique_ptr<train::Loss> loss = make_loss_of_kind(config);
  loss->set_balancing_coefficient(config.balancing);
  return loss;
}

}  // namespace rollmesh::algorithms
