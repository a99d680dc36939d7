#include "algorithms/losses.h"

#include <algorithm>

namespace rollmesh::algorithms {

ROLLMESH_JSON(LossConfig, kind, aggregation, scale, clip_low, clip_high, clip_dual, max_weight, kl,
              divergence, entropy, beta)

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
  explicit PolicyLoss(const LossConfig& objective) : settings_(objective) {}

  [[nodiscard]] Aggregation aggregation() const override { return settings_.aggregation; }
  [[nodiscard]] LossScope scope() const override {
    return settings_.kind == LossKind::gspo ? LossScope::sample : LossScope::token;
  }
  [[nodiscard]] bool reads_entropy() const override { return settings_.entropy != 0; }
  [[nodiscard]] const char* flag_metric() const override { return "clipped"; }

  [[nodiscard]] Participation participation(const schema::Sample& sample) const override {
    if (!sample.reward) return Participation::none;
    return has_advantage(sample) || settings_.kl > 0 || reads_entropy() ? Participation::trained
                                                                        : Participation::counted;
  }

  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    TokenLoss loss = surrogate(token);
    if (settings_.kl > 0) {
      const double ratio = settings_.max_weight > 0 ? 1 : std::exp(token.output - token.old);
      const auto [value, slope] =
          estimate_kl(settings_.divergence, token.output, token.reference, ratio);
      loss.value += settings_.kl * value;
      loss.grad += settings_.kl * slope;
    }
    const double scale = settings_.scale;
    return {scale * (loss.value - (settings_.entropy * token.entropy)), scale * loss.grad,
            -scale * settings_.entropy, loss.flag};
  }

 private:
  [[nodiscard]] TokenLoss surrogate(const LossInput& token) const {
    const train::SampleSums& totals = token.sums();
    const double advantage = token.sample.advantage_at(token.index);
    // A sample's ratio changes by 1 / tokens with each of them, and each has it in its loss. So
    // the slopes are those of a token's own ratio.
    const double ratio =
        std::exp(settings_.kind == LossKind::gspo ? (totals.output - totals.old) / totals.tokens
                                                  : token.output - token.old);
    const double bounded = std::clamp(ratio, 1 - settings_.clip_low, 1 + settings_.clip_high);
    if (settings_.kind == LossKind::cispo) {
      return {-advantage * bounded * token.output, -advantage * bounded, 0, bounded != ratio};
    }
    if (settings_.max_weight > 0) {
      const double weighed = -advantage * std::min(ratio, settings_.max_weight);
      return {weighed, weighed, 0, ratio > settings_.max_weight};
    }
    const double plain = -advantage * ratio;
    if (-advantage * bounded > plain) return {-advantage * bounded, 0, 0, true};
    if (advantage < 0 && settings_.clip_dual > 0 && ratio > settings_.clip_dual) {
      return {-advantage * settings_.clip_dual, 0, 0, true};
    }
    return {plain, plain, 0, false};
  }

  LossConfig settings_;
};

class ValueLoss final : public train::Loss {
 public:
  explicit ValueLoss(const LossConfig& objective) : settings_(objective) {}

  [[nodiscard]] Aggregation aggregation() const override { return settings_.aggregation; }
  [[nodiscard]] const char* flag_metric() const override { return "clipped"; }
  [[nodiscard]] Participation participation(const schema::Sample& sample) const override {
    return sample.reward ? Participation::trained : Participation::none;
  }

  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    const double old = token.old;
    const double target = token.sample.returns[token.index];
    const double error = token.output - target;
    const double bounded =
        std::clamp(token.output, old - settings_.clip_low, old + settings_.clip_low) - target;
    const double scale = settings_.scale;
    if (std::abs(bounded) > std::abs(error)) return {scale * bounded * bounded / 2, 0, 0, true};
    return {scale * error * error / 2, scale * error, 0, false};
  }

 private:
  LossConfig settings_;
};

class LikelihoodLoss final : public train::Loss {
 public:
  explicit LikelihoodLoss(const LossConfig& objective) : settings_(objective) {}

  [[nodiscard]] Aggregation aggregation() const override { return settings_.aggregation; }
  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    return {-settings_.scale * token.output, -settings_.scale};
  }

 private:
  LossConfig settings_;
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

// The last token of each of the two carries the pair's loss, so the mean over samples is the mean
// over pairs.
class PairLoss final : public train::Loss {
 public:
  explicit PairLoss(const LossConfig& objective)
      : kind_(objective.kind), beta_(kind_ == LossKind::ranking ? 1 : objective.beta) {}

  [[nodiscard]] Aggregation aggregation() const override { return Aggregation::seq_mean_token_sum; }
  [[nodiscard]] LossScope scope() const override { return LossScope::group; }
  [[nodiscard]] const char* flag_metric() const override { return "accuracy"; }

  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    const auto divisor = [&](const train::SampleSums& totals) {
      return kind_ == LossKind::ipo ? totals.tokens : 1;
    };
    const auto gain = [&](const train::SampleSums& totals) {
      return (totals.output - totals.reference) / divisor(totals);
    };
    const double margin = gain(token.group[0]) - gain(token.group[1]);
    const auto [value, slope] = of_margin(margin);
    TokenLoss loss = {.grad = (token.position == 0 ? 2 : -2) * slope / divisor(token.sums())};
    if (token.index == token.sums().last) {
      loss.value = value;
      loss.flag = margin > 0;
    }
    return loss;
  }

 private:
  [[nodiscard]] KlEstimate of_margin(double margin) const {
    if (kind_ == LossKind::ipo) {
      const double miss = margin - (1 / (2 * beta_));
      return {miss * miss, 2 * miss};
    }
    const double odds = beta_ * margin;
    return {std::max(0.0, -odds) + std::log1p(std::exp(-std::abs(odds))),
            -beta_ / (1 + std::exp(odds))};
  }

  LossKind kind_;
  double beta_;
};

}  // namespace

Json describe(const LossConfig& objective) { return objective; }

std::unique_ptr<train::Loss> make_loss(const Json& description) {
  const LossConfig objective = description;
  switch (objective.kind) {
    case LossKind::clipped:
    case LossKind::gspo:
    case LossKind::cispo:
      return std::make_unique<PolicyLoss>(objective);
    case LossKind::value:
      return std::make_unique<ValueLoss>(objective);
    case LossKind::likelihood:
      return std::make_unique<LikelihoodLoss>(objective);
    case LossKind::weighted:
      return std::make_unique<WeightedLoss>();
    default:
      return std::make_unique<PairLoss>(objective);
  }
}

}  // namespace rollmesh::algorithms
