#include "algorithms/pair_loss.h"

#include <algorithm>

namespace rollmesh::algorithms {
namespace {

// A number with its derivative by one sample's summed outputs, for forward-mode differentiation.
struct Dual {
  // NOLINTNEXTLINE(*-explicit-constructor, *-explicit-conversions): a constant is a dual number
  Dual(double value, double grad = 0) : value(value), grad(grad) {}

  double value;
  double grad;
};

Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.grad + b.grad}; }
Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.grad - b.grad}; }
Dual operator-(Dual a) { return {-a.value, -a.grad}; }
Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, (a.grad * b.value) + (a.value * b.grad)};
}
Dual operator/(Dual a, double b) { return {a.value / b, a.grad / b}; }
Dual square(Dual a) { return a * a; }
Dual exponential(Dual a) { return {std::exp(a.value), a.grad * std::exp(a.value)}; }

// This form does not overflow.
Dual log_sigmoid(Dual a) {
  return {std::min(0.0, a.value) - std::log1p(std::exp(-std::abs(a.value))),
          a.grad / (1 + std::exp(a.value))};
}

Dual sigmoid(Dual a) { return exponential(log_sigmoid(a)); }

struct Answer {
  Dual output;     // the sum of its log-probabilities, or a scalar head's reward
  Dual log_ratio;  // `output` minus the reference's
  double tokens;
};

// Both samples of a pair report the pair's loss on their last token, so the mean over samples
// equals the mean over pairs.
class PairLoss final : public train::Loss {
 public:
  explicit PairLoss(LossConfig config) : config_(std::move(config)) {
    if (is_ranking()) config_.beta = 1;
  }

  [[nodiscard]] train::Aggregation aggregation() const override {
    return train::Aggregation::seq_mean_token_sum;
  }
  [[nodiscard]] train::LossScope scope() const override { return train::LossScope::group; }
  [[nodiscard]] std::vector<std::string> metric_names() const override {
    std::vector<std::string> names = {"accuracy", "margin", "chosen_reward", "rejected_reward"};
    if (!is_ranking()) names.insert(names.end(), {"chosen_logprob", "rejected_logprob"});
    return names;
  }

  [[nodiscard]] train::TokenLoss evaluate(const train::LossInput& token) const override {
    const auto read = [&](std::size_t position) {
      const train::SampleSums& sums = token.group[position];
      const Dual output(sums.output, position == token.position ? 1 : 0);
      return Answer{output, output - sums.reference, sums.tokens};
    };
    const Answer chosen = read(0);
    const Answer rejected = read(1);
    Dual sum = 0;
    for (const auto& [term, weight] : config_.terms)
      sum = sum + (weight * evaluate_term(term, chosen, rejected, token.sample));
    train::TokenLoss loss = {.grad = 2 * sum.grad};  // both samples report the loss
    if (token.index != token.sums().last) return loss;
    loss.value = sum.value;
    loss.metrics = list_metrics(chosen, rejected);
    return loss;
  }

 private:
  [[nodiscard]] bool is_ranking() const { return config_.kind == LossKind::ranking; }

  [[nodiscard]] std::vector<double> list_metrics(const Answer& chosen,
                                                 const Answer& rejected) const {
    const auto reward = [&](const Answer& answer) {
      return is_ranking() ? answer.output.value : config_.beta * answer.log_ratio.value;
    };
    // IPO ranks a pair by its answers' means over tokens.
    const bool is_ipo = config_.terms.size() == 1 && config_.terms.front().first == PairTerm::ipo;
    const auto rank = [&](const Answer& answer) {
      return reward(answer) / (is_ipo ? answer.tokens : 1);
    };
    std::vector<double> metrics = {rank(chosen) > rank(rejected) ? 1.0 : 0.0,
                                   reward(chosen) - reward(rejected), reward(chosen),
                                   reward(rejected)};
    if (!is_ranking()) metrics.insert(metrics.end(), {chosen.output.value, rejected.output.value});
    return metrics;
  }

  [[nodiscard]] Dual evaluate_term(PairTerm term, const Answer& chosen, const Answer& rejected,
                                   const schema::Sample& sample) const {
    const double beta = config_.beta;
    const double flips = config_.label_smoothing;
    const Dual won = beta * chosen.log_ratio;
    const Dual lost = beta * rejected.log_ratio;
    const Dual margin = won - lost;
    const Dual mean_margin = (won / chosen.tokens) - (lost / rejected.tokens);
    switch (term) {
      case PairTerm::sigmoid:
        return -log_sigmoid(margin);
      case PairTerm::sigmoid_norm:
        return -log_sigmoid(mean_margin);
      case PairTerm::hinge:
        return margin.value < 1 ? 1 - margin : 0;
      case PairTerm::ipo:
        return square((mean_margin - 0.5) / beta);
      case PairTerm::robust:
        return ((flips * log_sigmoid(-margin)) - ((1 - flips) * log_sigmoid(margin))) /
               (1 - (2 * flips));
      case PairTerm::exo_pair:
        return (sigmoid(margin) * (log_sigmoid(margin) - std::log1p(-flips))) +
               (sigmoid(-margin) * (log_sigmoid(-margin) - std::log(flips)));
      case PairTerm::nca_pair:
        return -log_sigmoid(won) - ((log_sigmoid(-won) + log_sigmoid(-lost)) / 2);
      case PairTerm::bco_pair:
        return -log_sigmoid(won) - log_sigmoid(-lost);
      case PairTerm::sppo_hard:
        return square((won - 0.5) / beta) + square((lost + 0.5) / beta);
      case PairTerm::apo_zero:
        return sigmoid(-won) + sigmoid(lost);
      case PairTerm::apo_down:
        return sigmoid(won) + sigmoid(-margin);
      case PairTerm::discopop:
        return exponential(log_sigmoid(margin / config_.discopop_tau) - margin) -
               (log_sigmoid(margin) * sigmoid(-margin / config_.discopop_tau));
      case PairTerm::sft:
        return -chosen.output / sample.mean_chosen_tokens;
      case PairTerm::center:
        return square(chosen.output + rejected.output);
    }
    throw std::invalid_argument("a pair's loss has an unknown term");
  }

  LossConfig config_;
};

}  // namespace

std::unique_ptr<train::Loss> make_pair_loss(const LossConfig& config) {
  return std::make_unique<PairLoss>(config);
}

}  // namespace rollmesh::algorithms
