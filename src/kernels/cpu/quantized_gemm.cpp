#include "kernels/cpu/quantized_gemm.h"

#include <algorithm>

#include "kernels/cpu/parallel.h"

namespace rollmesh::kernels::cpu {
namespace {

// Outputs are split in multiples of this, which is a whole number of bands for every SIMD variant.
constexpr int64_t band_unit = 32;
// A task has about this many multiplications, or as many bytes to read as take as long. Shorter
// tasks balance the threads better, but each starts with a wait for memory.
constexpr int64_t task_products = 16'000'000;
// Reading a weight from memory takes about as long as multiplying it by this many tokens.
constexpr int64_t tokens_per_read = 12;

// The part of a product that has only some of its tokens and some of its outputs.
QuantizedMatmulArgs narrow(QuantizedMatmulArgs args, Range tokens, Range outputs) {
  args.rows = {args.rows.first + outputs.first, outputs.size};
  args.x.data += tokens.first * args.x.stride;
  args.out.data += (tokens.first * args.out.stride) + outputs.first;
  if (args.addend.data != nullptr)
    args.addend.data += (tokens.first * args.addend.stride) + outputs.first;
  args.tokens = tokens.size;
  return args;
}

}  // namespace

void quantized_gemm_on_this_thread(const SimdVariant& variant, const QuantizedMatmulArgs& args) {
  const auto multiply =
      has_vnni(variant) ? variant.quantized_matmul_vnni : variant.quantized_matmul;
  for (int64_t first = 0; first < args.tokens; first += max_quantized_tokens) {
    multiply(narrow(args, intersect({first, max_quantized_tokens}, {0, args.tokens}),
                    {0, args.rows.size}));
  }
}

void quantized_gemm(const SimdVariant& variant, const QuantizedMatmulArgs& args) {
  if (args.tokens == 0) return;
  const int64_t outputs = args.rows.size;
  const int64_t token_parts = ceil_div(args.tokens, max_quantized_tokens);
  const int64_t products =
      std::max(args.tokens / token_parts, tokens_per_read) * outputs * args.x.stride * block_values;
  const int64_t output_parts = std::min(round_up(ceil_div(products, task_products), thread_count()),
                                        ceil_div(outputs, band_unit));
  parallel_for(token_parts * output_parts, [&](int64_t task) {
    quantized_gemm_on_this_thread(
        variant, narrow(args, split_evenly(args.tokens, token_parts, task / output_parts, 8),
                        split_evenly(outputs, output_parts, task % output_parts, band_unit)));
  });
}

}  // namespace rollmesh::kernels::cpu
