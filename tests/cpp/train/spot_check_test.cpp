#include "train/spot_check.h"

#include "fixtures.h"
#include "model/heads/sampler.h"
#include "train/gradient_accumulator.h"

namespace rollmesh::train {
namespace {

// Notes whether the trainer's own pass, which reuses the sampler's, ever differs from it.
class AgreeingLoss final : public Loss {
 public:
  [[nodiscard]] Aggregation aggregation() const override { return Aggregation::token_mean; }
  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    agrees = agrees && token.output == token.old;
    return {.grad = 1};
  }

  mutable bool agrees = true;
};

enum class Fault { none, corrupt_cache, stale_weights, one_prompt_token };

// Decodes by hand, so that it can plant a fault, and returns the gap of an update on that sample.
double gap_with(Fault fault, int64_t version) {
  constexpr int64_t prompt_tokens = 40;
  constexpr int64_t all_tokens = 90;
  const auto decoder = testing::make_tiny_model(testing::kernels_named("auto"));
  decoder->weights().finish_loading(version);
  const auto memo =
      std::make_shared<model::ActivationCache>(decoder->make_activation_cache(all_tokens));
  const model::KvCache cache = decoder->make_kv_cache(all_tokens);
  const model::Sampler head(*decoder, {});
  schema::Group group = {.prompt = testing::make_prompt(0, prompt_tokens), .samples = {{}}};
  schema::Sample& sample = group.samples.front();

  std::vector<int64_t> ids(group.prompt.tokens.begin(), group.prompt.tokens.end());
  for (int64_t length = prompt_tokens; length < all_tokens; ++length) {
    const model::PackedBatch packed = {ids, {{{0, std::ssize(ids)}, {{0, length}}}}};
    const model::ForwardContext pass = decoder->make_context(packed);
    const model::Tensor embedded = decoder->embed(pass);
    const bool is_prompt = length == prompt_tokens;
    if (is_prompt && fault == Fault::one_prompt_token) embedded[0].neg_();
    memo->add(packed);
    const model::Tensor hidden = decoder->forward(pass, embedded, cache, memo.get());
    if (is_prompt && fault == Fault::corrupt_cache) cache.front().back().select(1, 7).zero_();
    const std::vector<model::SampleRequest> draws = {{std::ssize(ids) - 1, 0.5}};
    const model::SamplerOutput drawn = head.sample(hidden, draws, false, memo.get());
    ids = drawn.ids;
    sample.tokens.push_back(static_cast<schema::TokenId>(ids.front()));
    sample.mask.push_back(true);
    sample.log_probs.push_back(drawn.log_probs.front());
    sample.versions.push_back(version);
  }
  if (fault == Fault::stale_weights) decoder->weights().owned().front().mul_(1.01);

  const AgreeingLoss loss;
  GradientAccumulator accumulator(*decoder, {.micro_batch_tokens = all_tokens}, {}, loss);
  accumulator.reuse(memo);
  accumulator.add(group);
  const LossStats sums = accumulator.finish();
  EXPECT_EQ(sums.reused_tokens, sums.fed_tokens);
  EXPECT_TRUE(loss.agrees);
  return sums.log_prob_gap;
}

TEST(SpotCheckTest, TheGapShowsFaultsThatReuseWouldHide) {
  for (int64_t version = 0; version < 4; ++version) {
    EXPECT_EQ(gap_with(Fault::none, version), 0);
    EXPECT_GT(gap_with(Fault::corrupt_cache, version), 1e-4);
    EXPECT_GT(gap_with(Fault::stale_weights, version), 1e-4);
  }
}

TEST(SpotCheckTest, ItMovesFromStepToStepAndReachesThePromptsStart) {
  constexpr int64_t versions = 16;
  int64_t found = 0;
  for (int64_t version = 0; version < versions; ++version)
    found += gap_with(Fault::one_prompt_token, version) > 0 ? 1 : 0;
  EXPECT_GT(found, 0);
  EXPECT_LT(found, versions);
}

}  // namespace
}  // namespace rollmesh::train
