#include <ATen/ops/randn.h>

#include "fixtures.h"

namespace rollmesh::model {
namespace {

// The loss is a fixed weighted sum of the last residual stream.
class UnevenDecoderTest : public ::testing::Test {
 protected:
  static std::unique_ptr<Model> make(StorageOptions storage = {}) {
    return testing::make_tiny_model(testing::kernels_named("auto"), storage,
                                    testing::uneven_spec());
  }

  [[nodiscard]] double loss(const Model& model) const {
    const ForwardContext context = model.make_context(batch_);
    const Tensor residual = model.forward(context, model.embed(context), {}, nullptr);
    return (residual.to(at::kDouble) * loss_weights_).sum().item<double>();
  }

  // The gradient of each bucket, read as soon as its layer is done, as a reducer would.
  [[nodiscard]] std::vector<Tensor> gradient(const Model& model, bool recompute) const {
    const std::vector<Bucket>& buckets = model.weights().buckets();
    std::vector<Tensor> grads(buckets.size());
    const auto collect = [&](int64_t layer) {
      for (std::size_t index = 0; index < buckets.size(); ++index) {
        if (buckets[index].layer != layer) continue;
        grads[index] = buckets[index].grads.clone();
        buckets[index].grads.zero_();
      }
    };
    Tape tape = {model.make_context(batch_)};
    tape.residual = model.embed(tape.context);
    model.forward_for_backward({&tape, 1}, recompute);
    tape.residual = loss_weights_;
    model.backward({&tape, 1}, collect);
    model.embed_backward(tape.context, tape.residual);
    collect(schema::no_layer);
    return grads;
  }

  std::unique_ptr<Model> model_ = make();
  PackedBatch batch_ = {{5, 9, 2, 70, 5, 11}, {{{0, 6}, {{0, 6}}}}};
  Tensor loss_weights_ = at::randn({6, model_->spec().hidden()});
};

TEST_F(UnevenDecoderTest, TheGradientMatchesFiniteDifferences) {
  constexpr double step = 2e-3;
  const std::vector<Tensor> grads = gradient(*model_, false);
  const std::vector<Tensor> weights = model_->weights().owned();
  for (std::size_t index = 0; index < grads.size(); ++index) {
    const auto norm = grads[index].norm().item<double>();
    if (model_->weights().buckets()[index].is_frozen) {
      EXPECT_EQ(norm, 0);
      continue;
    }
    const Tensor start = weights[index].clone();
    const auto loss_at = [&](double distance) {
      weights[index].copy_(start + (grads[index] * (distance / norm)));
      return loss(*model_);
    };
    EXPECT_NEAR((loss_at(step) - loss_at(-step)) / (2 * step) / norm, 1, 2e-3) << index;
    weights[index].copy_(start);
  }
}

TEST_F(UnevenDecoderTest, LayersOfDifferentSizesShareBuffersAndRecomputeWithTheSameBits) {
  const std::vector<Tensor> expected = gradient(*model_, false);
  const std::vector<Tensor> grads =
      gradient(*make({.shard_gradients = true, .shard_weights = true}), true);
  ASSERT_EQ(grads.size(), expected.size());
  for (std::size_t index = 0; index < grads.size(); ++index)
    EXPECT_TRUE(grads[index].equal(expected[index])) << index;
}

}  // namespace
}  // namespace rollmesh::model
