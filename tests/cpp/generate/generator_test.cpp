#include <gmock/gmock.h>

#include "base/error.h"
#include "fixtures.h"

namespace rollmesh::generate {
namespace {

using testing::make_prompt;
using testing::sample_groups;

constexpr schema::CallOptions roomy = {.micro_batch_tokens = 512, .cache_tokens = 2048};

class GeneratorTest : public testing::EachVariant {};
ROLLMESH_ON_EACH_VARIANT(GeneratorTest);

SamplingParams truncated_sampling() {
  return {.seed = 5,
          .samples = 3,
          .max_new_tokens = 40,
          .distribution = {.temperature = 1.3F, .truncation = {.top_k = 60, .top_p = 0.95}},
          .end_ids = {2, 7}};
}

auto bits_of(const schema::Group& group) {
  std::vector<std::pair<std::vector<schema::TokenId>, std::vector<float>>> bits;
  for (const schema::Sample& sample : group.samples)
    bits.emplace_back(sample.tokens, sample.log_probs);
  return bits;
}

TEST_P(GeneratorTest, ASampleHasTheSameBitsAloneAndInAnyBatchOnAnyThreads) {
  const std::vector prompts = {make_prompt(0, 1), make_prompt(1, 16), make_prompt(2, 45),
                               make_prompt(3, 7)};
  for (const bool bfloat16 : {false, true}) {
    const auto model = testing::make_tiny_model(tuned_, {bfloat16});
    const std::vector together = sample_groups(*model, roomy, truncated_sampling(), prompts);

    const testing::Threads threads(3);
    // These limits are small enough to force chunked prefill, and preemption with recomputation.
    const schema::CallOptions cramped = {.micro_batch_tokens = 5, .cache_tokens = 96};
    const std::vector squeezed =
        sample_groups(*model, cramped, truncated_sampling(), {prompts.rbegin(), prompts.rend()});
    SamplingParams single = truncated_sampling();
    single.samples = 1;
    for (std::size_t index = 0; index < prompts.size(); ++index) {
      EXPECT_EQ(bits_of(squeezed[prompts.size() - 1 - index]), bits_of(together[index]));
      EXPECT_EQ(bits_of(sample_groups(*model, roomy, single, {prompts[index]})[0])[0],
                bits_of(together[index])[0]);
    }
  }
}

class SamplingTest : public ::testing::Test {
 protected:
  [[nodiscard]] schema::Group sample(const SamplingParams& sampling, int64_t row = 0) const {
    return sample_groups(*model_, roomy, sampling, {{.row = row, .tokens = {4, 5, 6}}})[0];
  }

  std::unique_ptr<model::Model> model_ = testing::make_tiny_model(testing::kernels_named("auto"));
};

TEST_F(SamplingTest, RandomnessDependsOnSeedRowAndSample) {
  SamplingParams sampling = {.samples = 2, .max_new_tokens = 20};
  const auto first = bits_of(sample(sampling));
  EXPECT_NE(first[0], first[1]);
  EXPECT_NE(bits_of(sample(sampling, 1)), first);
  sampling.seed = 1;
  EXPECT_NE(bits_of(sample(sampling)), first);
}

TEST_F(SamplingTest, AnEndIdIsTheSamplesLastToken) {
  SamplingParams sampling = truncated_sampling();
  sampling.samples = 40;
  int stopped = 0;
  for (const schema::Sample& completion : sample(sampling).samples) {
    const auto end = std::ranges::find_first_of(completion.tokens, sampling.end_ids);
    const bool has_stopped = completion.finish == schema::FinishReason::stop;
    EXPECT_EQ(end - completion.tokens.begin(),
              has_stopped ? std::ssize(completion.tokens) - 1 : sampling.max_new_tokens);
    stopped += has_stopped ? 1 : 0;
  }
  EXPECT_THAT(stopped, ::testing::AllOf(::testing::Gt(0), ::testing::Lt(40)));
}

TEST_F(SamplingTest, BannedIdsAreNeverSampled) {
  SamplingParams sampling = {.max_new_tokens = 100};
  for (int64_t id = 2; id < testing::tiny_vocabulary; ++id)
    sampling.distribution.banned.push_back(id);
  EXPECT_THAT(sample(sampling).samples[0].tokens, ::testing::Each(::testing::Lt(2)));
}

TEST_F(SamplingTest, TemperatureZeroIsGreedy) {
  const schema::Group group = sample({.max_new_tokens = 10, .distribution = {.temperature = 0}});
  std::vector<int64_t> ids = {4, 5, 6};
  for (const schema::TokenId token : group.samples[0].tokens) {
    EXPECT_EQ(token, model::sequence_logits(*model_, ids)[-1].argmax().item<int64_t>());
    ids.push_back(token);
  }
}

TEST_F(SamplingTest, LogitsThatAreNotFiniteAreAnError) {
  model_->weights().find("model.norm", schema::ParamKind::weight).value.fill_(NAN);
  EXPECT_THROW(std::ignore = sample({}), InputError);
  EXPECT_THROW(std::ignore = sample(truncated_sampling()), InputError);
}

}  // namespace
}  // namespace rollmesh::generate
