#include "train/spot_check.h"

#include "fixtures.h"
#include "model/heads/sampler.h"
#include "train/gradient_accumulator.h"

namespace rollmesh::train {
namespace {

// Records whether the trainer's outputs, which come from reused activations, always equal the
// sampler's.
class AgreeingLoss final : public Loss {
 public:
  [[nodiscard]] Aggregation aggregation() const override { return Aggregation::token_mean; }
  [[nodiscard]] TokenLoss evaluate(const LossInput& token) const override {
    agrees = agrees && token.head.output == token.old;
    return {.grad = 1};
  }

  mutable bool agrees = true;
};

enum class Fault { none, corrupt_cache, stale_weights, one_prompt_token };

// Decodes one sample step by step, so that a fault can be planted. Returns the log-probability gap
// of an update on that sample.
double gap_with(Fault fault, int64_t version) {
  constexpr int64_t prompt_tokens = 40;
  constexpr int64_t all_tokens = 90;
  const auto model = testing::make_tiny_model(testing::kernels_named("auto"));
  model->weights().finish_loading(version);
  const auto activations =
      std::make_shared<model::ActivationCache>(model->make_activation_cache(all_tokens));
  const model::KvCache cache = model->make_kv_cache(all_tokens);
  const model::Sampler sampler(*model, {});
  schema::Group group = {.prompt = testing::make_prompt(0, prompt_tokens), .samples = {{}}};
  schema::Sample& sample = group.samples.front();

  std::vector<int64_t> ids(group.prompt.tokens.begin(), group.prompt.tokens.end());
  for (int64_t length = prompt_tokens; length < all_tokens; ++length) {
    const model::PackedBatch packed = {ids, {{{0, std::ssize(ids)}, {{0, length}}}}};
    const model::ForwardContext context = model->make_context(packed);
    const model::Tensor embedded = model->embed(context);
    const bool is_prompt = length == prompt_tokens;
    if (is_prompt && fault == Fault::one_prompt_token) embedded[0].neg_();
    activations->add_keys(packed, activations->reserve(std::ssize(ids)));
    const model::Tensor hidden = model->forward(context, embedded, cache, activations.get());
    if (is_prompt && fault == Fault::corrupt_cache) cache.front().back().select(1, 7).zero_();
    const std::vector<model::SampleRequest> requests = {{std::ssize(ids) - 1, 0.5}};
    const model::SamplerOutput output =
        sampler.launch(hidden, requests, false, activations.get()).wait();
    ids = output.ids;
    sample.tokens.push_back(static_cast<schema::TokenId>(ids.front()));
    sample.mask.push_back(true);
    sample.log_probs.push_back(output.log_probs.front());
    sample.versions.push_back(version);
  }
  if (fault == Fault::stale_weights) model->weights().owned().front().mul_(1.01);

  const AgreeingLoss loss;
  GradientAccumulator accumulator(*model, {.micro_batch_tokens = all_tokens}, {}, loss);
  accumulator.reuse_activations(activations);
  accumulator.add(group);
  const LossStats stats = accumulator.finish();
  EXPECT_EQ(stats.reused_tokens, stats.fed_tokens);
  EXPECT_TRUE(loss.agrees);
  return stats.log_prob_gap;
}

TEST(SpotCheckTest, TheGapShowsFaultsThatReuseWouldHide) {
  for (int64_t version = 0; version < 4; ++version) {
    EXPECT_EQ(gap_with(Fault::none, version), 0);
    EXPECT_GT(gap_with(Fault::corrupt_cache, version), 1e-4);
    EXPECT_GT(gap_with(Fault::stale_weights, version), 1e-4);
  }
}

TEST(SpotCheckTest, CheckedTokensVaryByVersionAndReachThePromptsStart) {
  constexpr int64_t versions = 16;
  int64_t found = 0;
  for (int64_t version = 0; version < versions; ++version)
    found += gap_with(Fault::one_prompt_token, version) > 0 ? 1 : 0;
  EXPECT_GT(found, 0);
  EXPECT_LT(found, versions);
}

}  // namespace
}  // namespace rollmesh::train
