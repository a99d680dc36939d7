#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <gmock/gmock.h>

#include "fixtures.h"
#include "kernels/cuda/kernels.h"

// These tests run the CUDA kernels' logic on the CPU, with stand-ins for flash attention and
// graphs.
namespace rollmesh::kernels::cuda {
namespace {

// A stand-in for variable-length flash attention, written from its documentation.
Tensor fake_flash_attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                            const VarlenBatch& varlen, int64_t window) {
  const auto query_ends = download<int64_t>(varlen.cu_seqlens_q);
  const auto key_ends = download<int64_t>(varlen.cu_seqlens_k);
  std::vector<Tensor> outputs;
  for (std::size_t at = 1; at < query_ends.size(); ++at) {
    const auto cut = [&](const Tensor& x, const auto& ends) {
      return x.slice(0, ends[at - 1], ends[at]).transpose(0, 1).unsqueeze(0);
    };
    const int64_t count = query_ends[at] - query_ends[at - 1];
    const int64_t length = key_ends[at] - key_ends[at - 1];
    EXPECT_TRUE(count <= varlen.max_seqlen_q && length <= varlen.max_seqlen_k);
    const Tensor age = at::arange(length - count, length).unsqueeze(1) - at::arange(length);
    const Tensor mask = (age >= 0).logical_and(age < (window > 0 ? window : length));
    outputs.push_back(at::scaled_dot_product_attention(cut(queries, query_ends),
                                                       cut(keys, key_ends), cut(values, key_ends),
                                                       mask, 0, false, {}, true)[0]
                          .transpose(0, 1));
  }
  return at::cat(outputs);
}

void fail_on(const std::string& warning) { ADD_FAILURE() << warning; }

TEST(CudaKernelsTest, EveryFastPathPassesTheSelfCheck) {
  int64_t warnings = 0;
  Kernels(at::kCPU, [&](const std::string&) { ++warnings; }, {}, fake_flash_attention).self_check();
  EXPECT_EQ(warnings, 0);
}

// Samples twice. With end ids, samples end at different times, so the batches have many sizes.
// Those times depend on torch's random weights, which differ by processor, so the second run has no
// end ids and reaches the length limit. The head size is one that flash attention supports.
std::vector<std::vector<schema::TokenId>> sample_with(const Kernels::Warn& warn,
                                                      const GraphCapture& capture) {
  const auto model = testing::make_tiny_model(
      std::make_shared<Kernels>(at::kCPU, warn, capture, fake_flash_attention), {.bfloat16 = true},
      testing::tiny_spec(8));
  std::vector<std::vector<schema::TokenId>> tokens;
  for (const std::vector<schema::TokenId>& ends : {std::vector<schema::TokenId>{2, 7, 9, 11}, {}}) {
    for (const schema::Group& group :
         testing::sample_groups(*model, {.micro_batch_tokens = 64, .cache_tokens = 512},
                                {.samples = 3, .max_new_tokens = 60, .end_ids = ends},
                                {testing::make_prompt(0, 5), testing::make_prompt(1, 19)})) {
      for (const schema::Sample& sample : group.samples) tokens.push_back(sample.tokens);
    }
  }
  return tokens;
}

TEST(CudaKernelsTest, ReplayedGraphsSampleTheSameTokensAsEagerExecution) {
  int64_t graphs = 0;
  int64_t replays = 0;
  // This stand-in for a CUDA graph reruns the captured function. That function keeps the captured
  // batch's segments, just as a real graph keeps its sizes.
  const GraphCapture run_again = [&](const std::function<void()>& work) {
    ++graphs;
    work();
    return [&replays, work] {
      ++replays;
      work();
    };
  };
  EXPECT_EQ(sample_with(fail_on, run_again), sample_with(fail_on, {}));
  EXPECT_GT(graphs, 2);
  EXPECT_GT(replays, graphs);
}

TEST(CudaKernelsTest, AWrongGraphFallsBackToEagerExecution) {
  std::vector<std::string> warnings;
  const GraphCapture do_nothing = [](const std::function<void()>& work) {
    work();
    return [] {};
  };
  EXPECT_EQ(
      sample_with([&](const std::string& warning) { warnings.push_back(warning); }, do_nothing),
      sample_with(fail_on, {}));
  EXPECT_THAT(warnings, ::testing::ElementsAre(::testing::HasSubstr("a CUDA graph")));
}

TEST(CudaKernelsTest, AFastPathThatThrowsOrIsWrongFallsBackToTheReference) {
  const auto sees_one_more = [](const Tensor& queries, const Tensor& keys, const Tensor& values,
                                const VarlenBatch& varlen, int64_t window) {
    return fake_flash_attention(queries, keys, values, varlen, window > 0 ? window + 1 : 0);
  };
  const Tensor queries = at::randn({20, 2, 8});
  const Tensor cache = at::randn({2, 2, 20, 8}).to(at::kBFloat16);
  const std::vector<Segment> segments = {{{0, 20}, {{0, 20}}}};
  const Tensor expected =
      reference::Kernels(at::kCPU).attention(queries, {cache[0], cache[1]}, segments, 3);
  for (const FlashAttentionFn& flash :
       {FlashAttentionFn(flash_attention), FlashAttentionFn(sees_one_more)}) {
    std::vector<std::string> warnings;
    const Kernels kernels(
        at::kCPU, [&](const std::string& warning) { warnings.push_back(warning); }, {}, flash);
    kernels.self_check();
    EXPECT_THAT(warnings, ::testing::ElementsAre(::testing::HasSubstr("attention")));
    EXPECT_TRUE(kernels.attention(queries, {cache[0], cache[1]}, segments, 3).equal(expected));
  }
}

TEST(CudaKernelsTest, AttentionOverManyKeysIsSplitIntoSeveralCalls) {
  const Kernels kernels(at::kCPU, fail_on, {}, fake_flash_attention);
  std::vector<Segment> segments;
  for (int64_t row = 0; row < 40; ++row)
    segments.push_back({{row, 1}, {{0, 4000}, {4000 + row, 1}}});
  EXPECT_EQ(make_varlen_batches(kernels, segments, 0).size(), 3);
  const Tensor queries = at::randn({40, 2, 8}) * 4;
  const Tensor cache = at::randn({2, 1, 4040, 8}).to(at::kBFloat16);
  EXPECT_TRUE(testing::is_close(
      kernels.attention(queries, {cache[0], cache[1]}, segments, 0),
      reference::Kernels(at::kCPU).attention(queries, {cache[0], cache[1]}, segments, 0), 0.02));
}

}  // namespace
}  // namespace rollmesh::kernels::cuda
