#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>

#include "fixtures.h"

namespace rollmesh::kernels {
namespace {

using testing::is_close;

class AttentionTest : public testing::EachVariant {
 protected:
  // Writes keys and values x [2, tokens, heads, size] to `slots` of a new KV cache, whose other
  // slots hold NaN.
  [[nodiscard]] KeyValues make_kv_cache(const Tensor& x, const Tensor& slots,
                                        at::ScalarType dtype) const {
    const Tensor cache =
        at::full({2, x.size(2), slots.max().item<int64_t>() + 1, x.size(3)}, NAN, dtype);
    tuned_->write_kv_cache(x[0], slots, cache[0]);
    tuned_->write_kv_cache(x[1], slots, cache[1]);
    return {cache[0], cache[1]};
  }
};
ROLLMESH_ON_EACH_VARIANT(AttentionTest);

// A packed batch: a prompt, two samples that share its keys, and a separate sequence of one token.
constexpr int64_t tokens = 301;
std::vector<Segment> packed_segments() {
  return {{{0, 140}, {{0, 140}}},
          {{140, 150}, {{0, 140}, {140, 150}}},
          {{290, 10}, {{0, 140}, {290, 10}}},
          {{300, 1}, {{300, 1}}}};
}

TEST_P(AttentionTest, ForwardAndBackwardMatchTheReference) {
  for (const auto& [group, size, window] :
       {std::tuple{3, 64, 0}, {1, 6, 0}, {4, 20, 33}, {2, 16, 1}}) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      SCOPED_TRACE(::testing::Message() << "size " << size << " in " << dtype);
      const Tensor queries = at::randn({tokens, int64_t{2} * group, size});
      const Tensor dy = at::randn(queries.sizes());
      const Tensor x = at::randn({2, tokens, 2, size});
      const KeyValues kv = make_kv_cache(x, at::arange(tokens), dtype);
      const KeyValues float32_kv = {at::empty(kv.keys.sizes()), at::empty(kv.keys.sizes())};
      reference_->write_kv_cache(x[0].to(dtype), at::arange(tokens), float32_kv.keys);
      reference_->write_kv_cache(x[1].to(dtype), at::arange(tokens), float32_kv.values);
      const std::vector<Segment> segments = packed_segments();

      EXPECT_TRUE(is_close(tuned_->attention(queries, kv, {segments}, {window}),
                           reference_->attention(queries, float32_kv, {segments}, {window})));
      const AttentionGrads tuned_grads =
          tuned_->attention_backward(dy, {}, queries, kv, {segments}, {window});
      const AttentionGrads reference_grads =
          reference_->attention_backward(dy, {}, queries, float32_kv, {segments}, {window});
      // The three gradients are compared as one tensor, because the tolerance is relative and the
      // queries' gradient is zero with a window of 1.
      EXPECT_TRUE(is_close(
          at::cat({tuned_grads.queries, tuned_grads.keys, tuned_grads.values}, 1),
          at::cat({reference_grads.queries, reference_grads.keys, reference_grads.values}, 1)));
    }
  }
}

TEST_P(AttentionTest, DecodingFromScatteredPagesIsBitwiseEqualToPrefill) {
  for (const int64_t window : {0, 40}) {
    const Tensor queries = at::randn({150, 6, 24});
    const Tensor x = at::randn({2, 150, 2, 24});
    const std::vector<Segment> whole = {{{0, 150}, {{0, 150}}}};
    const Tensor expected = tuned_->attention(
        queries, make_kv_cache(x, at::arange(150), at::kFloat), {whole}, {window});

    // The KV cache has pages of 10 slots in reverse order, with NaN between the pages.
    const Tensor page = at::arange(150).floor_divide(10);
    const KeyValues paged = make_kv_cache(x, (14 - page) * 13 + at::arange(150) % 10, at::kFloat);
    std::vector<Segment> step = {{{0, 1}, {}}};
    for (int64_t position = 0; position < 150; ++position) {
      if (position % 10 == 0) step[0].keys.push_back({(14 - (position / 10)) * 13, 0});
      ++step[0].keys.back().size;
      ASSERT_TRUE(
          tuned_->attention(queries.narrow(0, position, 1), paged, {step}, {window})[0].equal(
              expected[position]));
    }
  }
}

TEST_P(AttentionTest, DecodingSamplesOfOnePromptTogetherIsBitwiseEqualToDecodingEachAlone) {
  const testing::Threads threads(1);
  const KeyValues kv = make_kv_cache(at::randn({2, 900, 2, 24}), at::arange(900), at::kFloat);
  std::vector<Segment> step;
  for (int64_t row = 0; row < 20; ++row) {
    step.push_back(
        {{row, 1}, {{0, 70}, {row < 15 ? 80 : 90, 5}, {100 + (row * 40), 1 + (row * 17 % 39)}}});
  }
  for (const auto& [group, window] : {std::pair{3, 0}, {1, 0}, {2, 30}, {3, 1}, {50, 0}}) {
    const Tensor queries = at::randn({20, int64_t{2} * group, 24});
    const Tensor together = tuned_->attention(queries, kv, {step}, {window});
    for (int64_t row = 0; row < 20; ++row) {
      const std::vector<Segment> alone = {{{0, 1}, step[row].keys}};
      ASSERT_TRUE(tuned_->attention(queries.narrow(0, row, 1), kv, {alone}, {window})[0].equal(
          together[row]));
    }
  }
}

TEST_P(AttentionTest, BackwardIsBitwiseEqualForAnyThreadCount) {
  const Tensor queries = at::randn({tokens, 6, 16});
  const Tensor dy = at::randn(queries.sizes());
  const KeyValues kv = make_kv_cache(at::randn({2, tokens, 2, 16}), at::arange(tokens), at::kFloat);
  const auto run = [&](int count) {
    const testing::Threads threads(count);
    const AttentionGrads grads =
        tuned_->attention_backward(dy, {}, queries, kv, {packed_segments()}, {});
    return at::cat({grads.queries, grads.keys, grads.values}, 1);
  };
  EXPECT_TRUE(run(1).equal(run(5)));
}

}  // namespace
}  // namespace rollmesh::kernels
