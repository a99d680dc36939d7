#include <cmath>
#include <numeric>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/token_rows.h"

namespace rollmesh::kernels::cpu {
namespace {

// Routes one token at a time, on one thread.
class TokenRouter {
 public:
  TokenRouter(const SimdVariant& variant, const RouterLayer& router, int64_t experts)
      : variant_(variant),
        options_(router.options),
        selection_bias_(optional_floats(router.selection_bias)),
        expert_scales_(optional_floats(router.expert_scales.value)),
        experts_(experts),
        scores_(experts),
        keys_(experts) {}

  void route(const float* logits, std::int32_t* choices, float* weights) {
    float divisor = options_.is_sigmoid ? score_by_sigmoid(logits) : score_by_softmax(logits);
    if (selection_bias_ != nullptr) add_to(keys_.data(), selection_bias_, experts_);
    replace_nan(keys_);
    if (options_.top_groups < options_.groups) keep_best_groups();
    rank(keys_, options_.top_k);
    if (options_.renormalizes) {
      divisor = router_epsilon;
      for (int64_t slot = 0; slot < options_.top_k; ++slot) divisor += scores_[ranking_[slot]];
    }
    for (int64_t slot = 0; slot < options_.top_k; ++slot) {
      const std::int32_t expert = choices[slot] = ranking_[slot];
      weights[slot] = scores_[expert] / divisor * options_.scale;
      if (expert_scales_ != nullptr) weights[slot] *= expert_scales_[expert];
    }
  }

 private:
  // These two fill `scores_` and `keys_`, and return what the scores must still be divided by.
  float score_by_softmax(const float* logits) {
    std::copy_n(logits, experts_, keys_.begin());
    return variant_.exp_and_sum(logits, experts_, variant_.row_max(logits, experts_), 1, 1,
                                scores_.data());
  }

  float score_by_sigmoid(const float* logits) {
    for (int64_t expert = 0; expert < experts_; ++expert) keys_[expert] = -std::abs(logits[expert]);
    variant_.exp_and_sum(keys_.data(), experts_, 0, 1, 1, scores_.data());
    for (int64_t expert = 0; expert < experts_; ++expert) {
      const float small = scores_[expert];
      keys_[expert] = scores_[expert] = (logits[expert] > 0 ? 1 : small) / (1 + small);
    }
    return 1;
  }

  static void replace_nan(std::vector<float>& keys) {
    std::ranges::replace_if(keys, [](float key) { return std::isnan(key); }, -INFINITY);
  }

  // Fills `ranking_` with the indices of all keys. The best `count` come first, in order.
  void rank(const std::vector<float>& keys, int64_t count) {
    ranking_.resize(keys.size());
    std::iota(ranking_.begin(), ranking_.end(), 0);
    std::partial_sort(ranking_.begin(), ranking_.begin() + count, ranking_.end(),
                      [key = keys.data()](std::int32_t a, std::int32_t b) {
                        return key[a] > key[b] || (key[a] == key[b] && a < b);
                      });
  }

  void keep_best_groups() {
    const int64_t size = experts_ / options_.groups;
    group_sums_.clear();
    for (auto first = keys_.begin(); first != keys_.end(); first += size) {
      float best = -INFINITY;
      float second = -INFINITY;
      for (const float key : std::span(first, size)) {
        second = std::max(second, std::min(best, key));
        best = std::max(best, key);
      }
      group_sums_.push_back(best + second);
    }
    replace_nan(group_sums_);
    rank(group_sums_, options_.top_groups);
    for (int64_t place = options_.top_groups; place < options_.groups; ++place)
      std::fill_n(keys_.begin() + (ranking_[place] * size), size, -INFINITY);
  }

  const SimdVariant& variant_;
  RouterOptions options_;
  const float* selection_bias_;
  const float* expert_scales_;
  int64_t experts_;
  std::vector<float> scores_;
  std::vector<float> keys_;  // what the experts are chosen by
  std::vector<float> group_sums_;
  std::vector<std::int32_t> ranking_;
};

}  // namespace

Routes Kernels::route(const Tensor& logits, const RouterLayer& router) const {
  const int64_t slots = router.options.top_k;
  Routes routes = {empty({logits.size(0), slots}, at::kInt),
                   empty({logits.size(0), slots}, at::kFloat)};
  const TokenRows rows(logits);
  const TokenRows weights(routes.weights);
  auto* const choices = routes.choices.data_ptr<std::int32_t>();
  parallel_for_blocks(rows.count(), ceil_div(rows.rows_per_task(), 4), [&](Range tokens) {
    TokenRouter token_router(variant_, router, rows.size());
    for (int64_t token = tokens.first; token < tokens.end(); ++token)
      token_router.route(rows[token], choices + (token * slots), weights[token]);
  });
  return routes;
}

ExpertGroups Kernels::group_by_expert(const Tensor& choices, int64_t experts) const {
  const Tensor flat = choices.contiguous();
  const std::span chosen(flat.const_data_ptr<std::int32_t>(), flat.numel());
  const auto group_of = [&](std::int32_t expert) { return expert < 0 ? experts : expert; };
  std::vector<std::int32_t> next(experts + 1);
  for (const std::int32_t expert : chosen) ++next.at(group_of(expert));
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  ExpertGroups groups = {empty({flat.numel()}, at::kInt), empty({experts + 1}, at::kInt)};
  std::ranges::copy(next, groups.starts.data_ptr<std::int32_t>());
  auto* const order = groups.order.data_ptr<std::int32_t>();
  for (std::int32_t choice = 0; const std::int32_t expert : chosen)
    order[next[group_of(expert)]++] = choice++;
  return groups;
}

Tensor Kernels::combine(const Tensor& rows, const Tensor& weights, const Tensor& residual) const {
  const Tensor y = empty({weights.size(0), rows.size(1)}, at::kFloat);
  const TokenRows inputs(rows);
  const TokenRows factors(weights);
  const TokenRows residuals(residual);
  const TokenRows sums(y);
  const int64_t slots = factors.size();
  parallel_for_blocks(sums.count(), sums.rows_per_task(), [&](Range tokens) {
    for (int64_t token = tokens.first; token < tokens.end(); ++token) {
      std::fill_n(sums[token], sums.size(), 0.0F);
      for (int64_t slot = 0; slot < slots; ++slot) {
        variant_.add_scaled(inputs[(token * slots) + slot], factors[token][slot], sums.size(),
                            sums[token]);
      }
      if (residual.defined()) variant_.add_scaled(residuals[token], 1, sums.size(), sums[token]);
    }
  });
  return y;
}

}  // namespace rollmesh::kernels::cpu
