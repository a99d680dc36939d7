#include "algorithms/losses.h"

#include <algorithm>

#include "algorithms/pair_loss.h"

namespace rollmesh::model {
ROLLMESH_JSON(Divergence, kind, teacher_share)
}

namespace rollmesh::algorithms {

ROLLMESH_JSON(LossConfig, kind, aggregation, scale, clip_low, clip_high, clip_dual, max_weight, kl,
              kl_estimator, entropy, beta, balancing, masks_cut_off, sapo_positive, sapo_negative,
              distillation, divergence, terms, label_smoothing, discopop_tau, has_other_reference)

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

// Whether a loss on sampled tokens leaves the sample out, and if so, whether it still counts.
std::optional<Participation> find_exclusion(const LossConfig& config,
                                            const schema::Sample& sample) {
  if (sample.is_left_out || (!sample.reward && config.distillation == 0))
    return Participation::none;
  if (!config.masks_cut_off || sample.finish != schema::FinishReason::length) return {};
  // A masked sample has no tokens to count, but is still one of the samples.
  return config.aggregation == Aggregation::token_mean ? Participation::none
                                                       : Participation::counted;
}

class PolicyLoss final : public train::Loss {
 public:
  explicit PolicyLoss(LossConfig config) : config_(std::move(config)) {}

  [[nodiscard]] Aggregation aggregation() const override { return config_.aggregation; }
  [[nodiscard]] LossScope scope() const override {
    return config_.kind == LossKind::gspo || config_.kind == LossKind::sequence ? LossScope::sample
                                                                                : LossScope::token;
  }
  [[nodiscard]] bool reads_entropy() const override { return config_.entropy != 0; }
  [[nodiscard]] std::optional<model::Divergence> divergence() const override {
    return distils() ? std::optional(config_.divergence) : std::nullopt;
  }
  [[nodiscard]] std::vector<std::string> metric_names() const override {
    if (distils()) return {"clipped", "divergence"};
    return {"clipped"};
  }

  [[nodiscard]] Participation participation(const schema::Sample& sample) const override {
    const bool has_loss = has_advantage(sample) || config_.kl > 0 || reads_entropy() || distils();
    return find_exclusion(config_, sample)
        .value_or(has_loss ? Participation::trained : Participation::counted);
  }

  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    const double output = token.head.output;
    auto [value, grad, is_clipped] = surrogate(token);
    // A sample's one term is shared among its tokens, while each token gets its whole gradient.
    if (config_.kind == LossKind::sequence) value /= token.sums().tokens;
    if (config_.kl > 0) {
      // With stale samples, the weights being trained count as the old policy, so this ratio is 1.
      const double ratio = config_.max_weight > 0 ? 1 : std::exp(output - token.old);
      const KlEstimate kl = estimate_kl(config_.kl_estimator, output, token.reference, ratio);
      value += config_.kl * kl.value;
      grad += config_.kl * kl.grad;
    }
    value +=
        (config_.distillation * token.head.divergence) - (config_.entropy * token.head.entropy);
    const double scale = config_.scale;
    TokenLoss loss = {scale * value,
                      scale * grad,
                      -scale * config_.entropy,
                      scale * config_.distillation,
                      {is_clipped ? 1.0 : 0.0}};
    if (distils()) loss.metrics.push_back(token.head.divergence);
    return loss;
  }

 private:
  struct Surrogate {
    double value = 0;
    double grad = 0;
    bool is_clipped = false;
  };

  [[nodiscard]] bool distils() const { return config_.distillation > 0; }

  [[nodiscard]] double log_ratio(const LossInput& token) const {
    const train::SampleSums& sums = token.sums();
    if (config_.kind == LossKind::sequence) return sums.output - sums.old;
    // GSPO's ratio has the derivative ratio / n by each of a sample's n log-probabilities, and it
    // appears in all n token losses. The gradient is therefore the same as for a per-token ratio.
    if (config_.kind == LossKind::gspo) return (sums.output - sums.old) / sums.tokens;
    return token.head.output - token.old;
  }

  // Returns the policy-gradient term. The ratio is its own derivative with respect to the
  // log-probability, so the term -advantage * ratio has `grad` equal to `value`. A term that PPO
  // clips is constant, and has a `grad` of 0.
  [[nodiscard]] Surrogate surrogate(const LossInput& token) const {
    const double advantage = token.sample.advantage_at(token.index);
    const double ratio = std::exp(log_ratio(token));
    const double clipped = std::clamp(ratio, 1 - config_.clip_low, 1 + config_.clip_high);
    if (config_.kind == LossKind::cispo) {
      return {-advantage * clipped * token.head.output, -advantage * clipped, clipped != ratio};
    }
    if (config_.kind == LossKind::sapo) {
      const double temperature = advantage > 0 ? config_.sapo_positive : config_.sapo_negative;
      const double gate = 1 / (1 + std::exp(temperature * (1 - ratio)));
      return {-advantage * gate * 4 / temperature, -advantage * 4 * gate * (1 - gate) * ratio};
    }
    // Stale samples use truncated importance sampling in place of PPO's clipping. The capped ratio
    // is a constant weight on the policy gradient, so a capped token still has a gradient.
    if (config_.max_weight > 0) {
      const double weighted = -advantage * std::min(ratio, config_.max_weight);
      return {weighted, weighted, ratio > config_.max_weight};
    }
    const double unclipped = -advantage * ratio;
    if (-advantage * clipped > unclipped) return {-advantage * clipped, 0, true};
    if (advantage < 0 && config_.clip_dual > 0 && ratio > config_.clip_dual) {
      return {-advantage * config_.clip_dual, 0, true};
    }
    return {unclipped, unclipped};
  }

  LossConfig config_;
};

class ValueLoss final : public train::Loss {
 public:
  explicit ValueLoss(LossConfig config) : config_(std::move(config)) {}

  [[nodiscard]] Aggregation aggregation() const override { return config_.aggregation; }
  [[nodiscard]] std::vector<std::string> metric_names() const override { return {"clipped"}; }
  [[nodiscard]] Participation participation(const schema::Sample& sample) const override {
    return find_exclusion(config_, sample).value_or(Participation::trained);
  }

  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    // PPO's value clip is symmetric, so `clip_low` is its range on both sides of the old value.
    const double old = token.old;
    const double output = token.head.output;
    const double target = token.sample.returns[token.index];
    const double error = output - target;
    const double clipped =
        std::clamp(output, old - config_.clip_low, old + config_.clip_low) - target;
    const double scale = config_.scale;
    if (std::abs(clipped) > std::abs(error))
      return {.value = scale * clipped * clipped / 2, .metrics = {1}};
    return {.value = scale * error * error / 2, .grad = scale * error, .metrics = {0}};
  }

 private:
  LossConfig config_;
};

class LikelihoodLoss final : public train::Loss {
 public:
  explicit LikelihoodLoss(LossConfig config) : config_(std::move(config)) {}

  [[nodiscard]] Aggregation aggregation() const override { return config_.aggregation; }
  [[nodiscard]] bool reads_is_top() const override { return true; }
  [[nodiscard]] std::vector<std::string> metric_names() const override {
    return {"token_accuracy"};
  }
  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    const double output = token.head.output;
    const double weight = config_.scale * (config_.kind == LossKind::dft ? std::exp(output) : 1);
    return {.value = -weight * output, .grad = -weight, .metrics = {token.head.is_top}};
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
    return {-weight * token.head.output, -weight};
  }
};

std::unique_ptr<train::Loss> make_loss_of_kind(const LossConfig& config) {
  switch (config.kind) {
    case LossKind::clipped:
    case LossKind::gspo:
    case LossKind::cispo:
    case LossKind::sequence:
    case LossKind::sapo:
      return std::make_unique<PolicyLoss>(config);
    case LossKind::value:
      return std::make_unique<ValueLoss>(config);
    case LossKind::likelihood:
    case LossKind::dft:
      return std::make_unique<LikelihoodLoss>(config);
    case LossKind::weighted:
      return std::make_unique<WeightedLoss>();
    case LossKind::preference:
    case LossKind::ranking:
      return make_pair_loss(config);
  }
  throw std::invalid_argument("a loss has an unknown kind: " + Json(config.kind).dump());
}

}  // namespace

Json describe(const LossConfig& config) { return config; }

std::unique_ptr<train::Loss> make_loss(const Json& description) {
  const LossConfig config = description;
  std::unique_ptr<train::Loss> loss = make_loss_of_kind(config);
  loss->set_balancing_coefficient(config.balancing);
  loss->set_has_other_reference(config.has_other_reference);
  return loss;
}

}  // namespace rollmesh::algorithms
