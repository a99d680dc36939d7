#include <ATen/ops/randn.h>

#include "fixtures.h"

namespace rollmesh::model {
namespace {

// The requests fill several of the head's chunks.
constexpr int64_t rows = 400;

class HeadsTest : public ::testing::Test {
 protected:
  [[nodiscard]] static std::vector<SampleRequest> make_requests() {
    std::vector<SampleRequest> requests;
    for (int64_t row = 0; row < rows; ++row) requests.push_back({row, real(row) / rows});
    return requests;
  }

  [[nodiscard]] std::vector<float> score(const SamplerOutput& sampled,
                                         const MaskStore* store) const {
    std::vector<ScoredToken> tokens;
    for (int64_t row = 0; row < rows; ++row)
      tokens.push_back({row, sampled.ids[row], &sampled.sampling_masks.at(row)});
    const std::vector<HeadOutput> outputs =
        make_output_head(*model_, truncated_, store)->score(hidden_, tokens, {});
    return list_field(std::span(outputs), &HeadOutput::output);
  }

  std::unique_ptr<Model> model_ = testing::make_tiny_model(testing::kernels_named("auto"));
  Tensor hidden_ = at::randn({rows, model_->spec().hidden()});
  Distribution truncated_ = {.temperature = 0.3F, .truncation = {.top_p = 0.5}};
};

TEST_F(HeadsTest, ARequestInAMixedBatchGetsTheResultsThatItGetsAlone) {
  const std::array distributions = {Distribution{}, Distribution{.temperature = 0}, truncated_};
  const std::array<std::optional<int64_t>, 5> counts = {std::nullopt, 0, 2, 5, 1000};
  std::vector<SampleRequest> requests = make_requests();
  for (SampleRequest& request : requests) {
    request.distribution = &distributions.at(request.row % 3);
    request.top_logprobs = counts.at(request.row % 5);
    if (request.row % 7 == 0) request.bias = {{request.row % 11, 2.5F}};
  }
  const Sampler sampler(*model_, {});
  PendingSamples pending = sampler.launch(hidden_, requests, false, nullptr);
  const SamplerOutput all = pending.wait();
  EXPECT_EQ(kernels::download<int64_t>(pending.ids()), all.ids);
  for (int64_t row = 0; row < rows; row += 4) {
    const SamplerOutput alone = sampler.launch(hidden_, {&requests[row], 1}, false, nullptr).wait();
    EXPECT_EQ(all.ids[row], alone.ids.front());
    EXPECT_EQ(all.log_probs[row], alone.log_probs.front());
    EXPECT_EQ(all.top_logprobs[row], alone.top_logprobs.front());
  }
  // Request 4 is greedy and asks for more ids than there are, so it reports the whole softmax.
  ASSERT_EQ(std::ssize(all.top_logprobs[4]), testing::tiny_vocabulary);
  EXPECT_EQ(all.top_logprobs[4].front(), std::pair(all.ids[4], all.log_probs[4]));
  EXPECT_LT(all.log_probs[4], 0);
}

TEST_F(HeadsTest, MasksThatDoNotFitTheStoreGoToTheHost) {
  Sampler sampler(*model_, truncated_);
  const SamplerOutput on_host = sampler.launch(hidden_, make_requests(), true, nullptr).wait();
  EXPECT_EQ(score(on_host, nullptr), on_host.log_probs);

  int64_t words = 0;
  for (const schema::SamplingMask& mask : on_host.sampling_masks) words += std::ssize(mask.words);
  MaskStore store(model_->kernels(), /*bytes=*/2 * words, /*version=*/1);
  sampler.set_mask_store(store);
  const SamplerOutput mixed = sampler.launch(hidden_, make_requests(), true, nullptr).wait();
  EXPECT_TRUE(mixed.sampling_masks.front().stored);
  EXPECT_EQ(mixed.sampling_masks.back(), on_host.sampling_masks.back());
  EXPECT_EQ(score(mixed, &store), on_host.log_probs);

  const MaskStore next_step(model_->kernels(), /*bytes=*/2 * words, /*version=*/2);
  EXPECT_THROW(std::ignore = score(mixed, &next_step), std::logic_error);
}

}  // namespace
}  // namespace rollmesh::model
