#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/token_rows.h"

namespace rollmesh::kernels::cpu {
namespace {

constexpr float left_out = -std::numeric_limits<float>::infinity();

// Ids per float32 partial sum. The partial sums are added in order, in float64.
constexpr int64_t block_ids = 512;

// The softmax of one row of logits. An id's weight is its probability times the total.
class Softmax {
 public:
  Softmax(const Variant& variant, std::span<float> logits, float temperature)
      : variant_(variant),
        logits_(logits),
        scale_(1 / temperature),
        largest_(variant.largest(logits.data(), std::ssize(logits))) {
    for (int64_t first = 0; first < std::ssize(logits); first += block_ids) {
      total_ += weigh_block(first, nullptr);
      cumulative_.push_back(total_);
    }
  }

  [[nodiscard]] float log_prob(int64_t id) const {
    return static_cast<float>(((logits_[id] - largest_) * scale_) - std::log(total_));
  }

  [[nodiscard]] int64_t draw(double uniform) const {
    const double target = uniform * total_;
    const auto block = std::ranges::upper_bound(cumulative_, target);
    if (block == cumulative_.end()) return 0;  // NaN logits, which the log-probability will show
    const int64_t first = (block - cumulative_.begin()) * block_ids;
    std::array<float, block_ids> weights{};
    weigh_block(first, weights.data());
    double sum = first == 0 ? 0 : *std::prev(block);
    int64_t drawn = first;
    // This sum may round below the block's, so it ends on the last id that can be drawn.
    for (int64_t at = 0; at < block_ids && sum <= target; ++at) {
      sum += weights[at];
      if (weights[at] > 0) drawn = first + at;
    }
    return drawn;
  }

  // Overwrites the logits with the gradient of grad * log_prob(id).
  void differentiate(int64_t id, float grad) const {
    const float slope = grad * scale_;
    variant_.exponentiate(logits_.data(), std::ssize(logits_), largest_, scale_,
                          static_cast<float>(-slope / total_), logits_.data());
    logits_[id] += slope;
  }

  [[nodiscard]] double total() const { return total_; }
  [[nodiscard]] double weight(float logit) const { return std::exp((logit - largest_) * scale_); }
  [[nodiscard]] double logit(double weight) const { return largest_ + (std::log(weight) / scale_); }

 private:
  float weigh_block(int64_t first, float* weights) const {
    const int64_t size = std::min(block_ids, std::ssize(logits_) - first);
    return variant_.exponentiate(&logits_[first], size, largest_, scale_, 1, weights);
  }

  const Variant& variant_;
  std::span<float> logits_;
  float scale_;
  float largest_;
  double total_ = 0;
  std::vector<double> cumulative_;
};

struct Candidate {
  float logit;
  int64_t id;
};

bool precedes(const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

// NaN stays, so that it shows in the log-probability.
void keep_up_to(std::span<float> logits, const Candidate& last) {
  const auto after = logits.begin() + last.id + 1;
  std::transform(logits.begin(), after, logits.begin(),
                 [cut = last.logit](float x) { return x < cut ? left_out : x; });
  std::transform(after, logits.end(), after,
                 [cut = last.logit](float x) { return x <= cut ? left_out : x; });
}

void keep_top_k(std::span<float> logits, int64_t k) {
  std::vector<Candidate> best;
  float bar = left_out;
  const auto prune = [&] {
    std::nth_element(best.begin(), best.begin() + k - 1, best.end(), precedes);
    best.resize(k);
    bar = best.back().logit;
  };
  for (int64_t id = 0; id < std::ssize(logits); ++id) {
    if (logits[id] > bar) best.push_back({logits[id], id});
    if (std::ssize(best) == 2 * k) prune();
  }
  if (std::ssize(best) < k) return;
  prune();
  keep_up_to(logits, best.back());
}

// Finds the id that takes the mass to p by halving, in linear time: a flat row keeps most ids.
void keep_top_p(std::span<float> logits, const Softmax& softmax, double p) {
  // Ids below this hold less than 1 - p between them, so none is kept.
  const double bar =
      softmax.logit((1 - p) * softmax.total() / static_cast<double>(2 * logits.size()));
  std::vector<Candidate> candidates;
  for (int64_t id = 0; id < std::ssize(logits); ++id) {
    if (logits[id] >= bar) candidates.push_back({logits[id], id});
  }
  if (candidates.empty()) return;
  double missing = p * softmax.total();
  std::span<Candidate> open = candidates;
  while (open.size() > 1) {
    const auto middle = open.begin() + (std::ssize(open) / 2);
    std::nth_element(open.begin(), middle, open.end(), precedes);
    double mass = 0;
    for (const Candidate& candidate : std::span(open.begin(), middle))
      mass += softmax.weight(candidate.logit);
    if (mass >= missing) {
      open = {open.begin(), middle};
    } else {
      missing -= mass;
      open = {middle, open.end()};
    }
  }
  keep_up_to(logits, open.front());
}

template <class Body>
void for_each_row(const Tensor& logits, const Body& body) {
  const TokenRows rows(logits);
  parallel_for(rows.count(), [&](int64_t row) { body(row, std::span(rows[row], rows.size())); });
}

}  // namespace

void Kernels::truncate(const Tensor& logits, float temperature, Truncation truncation) const {
  for_each_row(logits, [&](int64_t, std::span<float> values) {
    if (truncation.top_k > 0 && truncation.top_k < std::ssize(values))
      keep_top_k(values, truncation.top_k);
    if (truncation.top_p < 1)
      keep_top_p(values, Softmax(variant_, values, temperature), truncation.top_p);
  });
}

Tensor Kernels::sample(const Tensor& logits, float temperature, const Tensor& uniforms) const {
  const Tensor ids = at::empty({logits.size(0)}, at::kLong);
  auto drawn = ids.accessor<int64_t, 1>();
  const auto numbers = uniforms.accessor<double, 1>();
  for_each_row(logits, [&](int64_t row, std::span<float> values) {
    drawn[row] = Softmax(variant_, values, temperature).draw(numbers[row]);
  });
  return ids;
}

Tensor Kernels::log_probs(const Tensor& logits, float temperature, const Tensor& ids) const {
  const Tensor y = at::empty({logits.size(0)}, at::kFloat);
  auto results = y.accessor<float, 1>();
  const auto chosen = ids.accessor<int64_t, 1>();
  for_each_row(logits, [&](int64_t row, std::span<float> values) {
    results[row] = Softmax(variant_, values, temperature).log_prob(chosen[row]);
  });
  return y;
}

Tensor Kernels::log_probs_backward(const Tensor& dy, const Tensor& logits, float temperature,
                                   const Tensor& ids) const {
  const auto grads = dy.accessor<float, 1>();
  const auto chosen = ids.accessor<int64_t, 1>();
  for_each_row(logits, [&](int64_t row, std::span<float> values) {
    Softmax(variant_, values, temperature).differentiate(chosen[row], grads[row]);
  });
  return logits;
}

}  // namespace rollmesh::kernels::cpu
