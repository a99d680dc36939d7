#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/quantization.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/options.h"

namespace rollmesh::kernels::cpu {

// The bits of a bfloat16 value, and those of a float16 one.
using Bfloat16 = std::uint16_t;
using Float16 = std::uint16_t;

// A row-major matrix whose rows start `stride` elements apart.
template <class T>
struct MatrixView {
  T* data = nullptr;
  int64_t stride = 0;
};

// How a matmul combines its sums with the output matrix c.
enum class OutputMode {
  assign,  // c = sum
  add,     // c = c + sum
  resume,  // the accumulator starts from c, so a sum split over calls has the bits of one call
};

// Describes the single-threaded matmul c(row, column) = the sum over k of a(row, k) * b(k, column).
// Each sum is one chain of multiply-adds in order of k.
struct MatmulArgs {
  const float* a = nullptr;  // a(row, k) is a[row * a_row_stride + k * a_k_stride]
  int64_t a_row_stride = 0;
  int64_t a_k_stride = 1;
  // `b` is stored in panels of `panel_width` columns. b(k, column) is
  // b[column / panel_width * b_panel_stride + k * b_k_stride + column % panel_width].
  // The columns must be readable up to a whole number of vectors.
  const float* b = nullptr;
  int64_t b_k_stride = 0;
  int64_t b_panel_stride = 0;
  MatrixView<float> c;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  OutputMode mode = OutputMode::assign;
  Prefetcher upcoming = {};  // memory that the caller reads next, to prefetch meanwhile
};

// The skinny matmul is bound by memory, so it completes this many rows before it starts the next.
inline constexpr int64_t skinny_step_rows = 16;

// Describes a matmul for very few tokens, with an optional addend:
// out(token, row) = addend(token, row) + the sum over k of a(row, k) * b(token, k).
// Each sum has the same order, and so the same bits, as with `MatmulArgs`.
struct SkinnyMatmulArgs {
  MatrixView<const float> a;
  MatrixView<const float> b;
  MatrixView<const float> addend;
  MatrixView<float> out;
  int64_t rows = 0;    // a multiple of `lanes`
  int64_t tokens = 0;  // at most lanes / 2
  int64_t depth = 0;
  // If `a` is a block of longer rows, how many words they have before and after it. The caller must
  // then go through all blocks of `skinny_step_rows` rows before it starts the next rows.
  int64_t words_before = 0;
  int64_t words_after = 0;
};

// A quantised weight, with a row for each output. The stride of `codes` is a multiple of 4.
struct QuantizedMatrix {
  MatrixView<const std::uint8_t> codes;
  MatrixView<const Float16> scales;
  bool is_int4 = false;
};

// One block of a row that is being quantised, or of a token's rounded inputs.
struct QuantizedBlock {
  std::uint8_t codes[block_values];  // NOLINT(*-avoid-c-arrays): SIMD code calls no library code
  float scale;
  // What to add to the block's dot product with a weight's codes, if those are taken as unsigned.
  std::int32_t correction;
};

// The most tokens of one `QuantizedMatmulArgs`, which is a multiple of 8.
inline constexpr int64_t max_quantized_tokens = 128;

// Describes out(token, i) = addend(token, i) + the dot product of the token's row of `x` with row
// `rows.first + i` of the weight. The addend is optional, and `x.stride` is the number of blocks.
struct QuantizedMatmulArgs {
  QuantizedMatrix weight;
  Range rows;
  MatrixView<const QuantizedBlock> x;
  int64_t tokens = 0;
  MatrixView<const float> addend;
  MatrixView<float> out;
};

// A matrix of attention scores or probabilities, with a row per key and a column per query.
struct AttentionScores {
  float* data;
  int64_t keys;
  int64_t columns;  // a multiple of `lanes`; also the stride between rows
  float scale;
  // Optional: one more row, for each column's attention sink. It is not multiplied by `scale`.
  float* sinks;
};

// The inputs for normalising one row of `size` floats.
struct NormRow {
  const float* x;
  const float* weight;
  int64_t size;
  NormOptions options;
};

// One token's part of a causal depthwise convolution over `size` channels.
struct ConvRow {
  const float* const* inputs;      // a row for each tap, oldest first
  MatrixView<const float> weight;  // [taps, size]
  int64_t taps;
  int64_t size;
};

// One value head's part of the gated delta rule, over one segment. Matrices have a row per token.
struct DeltaHead {
  MatrixView<const float> queries;
  MatrixView<const float> keys;
  MatrixView<const float> values;
  const float* betas;
  const float* decays;
  const float* initial_state;  // [key_size, value_size], or null for zeros
  int64_t tokens;
  int64_t key_size;
  int64_t value_size;
};

// What the backward pass of a `DeltaHead` reads and writes.
struct DeltaHeadGrads {
  MatrixView<const float> output;
  MatrixView<const float> dy;
  const float* final_state;  // null for zeros
  // The pass adds to the next four, and assigns the other two.
  MatrixView<float> queries;
  MatrixView<float> keys;
  float* betas;
  float* log_decays;
  MatrixView<float> values;
  float* initial_state;
};

// The delta rule works on strips of a state that have at most this many columns.
inline constexpr int64_t max_strip_width = 64;

// `size` consecutive elements of a parameter and its optimiser state. The moments are null for SGD.
struct OptimizerBlock {
  float* master;
  float* grad;
  float* exp_avg;
  float* exp_avg_sq;
  int64_t size;
};

// The table of single-threaded SIMD routines for one instruction set. All variants are compiled
// from the same source in `simd/`. An optional pointer is null when absent.
struct SimdVariant {
  const char* name;
  int64_t lanes;        // floats in a vector
  int64_t panel_width;  // the columns of one register tile of `matmul`

  void (*matmul)(const MatmulArgs&);
  // Like `matmul`, but each 32-bit word of a and b holds two bfloat16 values that are adjacent in
  // k. The `_pairs` functions are null if the instruction set has no bfloat16 dot product.
  void (*matmul_pairs)(const MatmulArgs&);
  void (*skinny_matmul)(const SkinnyMatmulArgs&);
  void (*skinny_matmul_pairs)(const SkinnyMatmulArgs&);
  // Only without that product: each word of `a` holds two bfloat16 values, and `b` has a float for
  // each of them. `depth` counts the words.
  void (*skinny_matmul_bfloat16)(const SkinnyMatmulArgs&);

  void (*quantized_matmul)(const QuantizedMatmulArgs&);
  // Gives the same bits faster, on a processor for which `has_vnni` holds.
  void (*quantized_matmul_vnni)(const QuantizedMatmulArgs&);
  // Each block's correction is for weights whose unsigned codes are `weight_offset` too large.
  void (*quantize_int8)(const float* x, int64_t blocks, std::int32_t weight_offset,
                        QuantizedBlock* to);
  void (*quantize_int4)(const float* x, int64_t blocks, QuantizedBlock* to);
  void (*dequantize)(const QuantizedMatrix&, int64_t row, Range blocks, float* to);

  // Computes to(column, row) = from(row, column) + addend(column, row). Without the optional addend
  // the bits are copied unchanged, so the words may be bfloat16 pairs.
  void (*transpose)(MatrixView<const float> from, int64_t rows, int64_t columns,
                    MatrixView<const float> addend, MatrixView<float> to);
  void (*copy)(MatrixView<const float> from, int64_t rows, int64_t columns, MatrixView<float> to);
  void (*to_bfloat16)(const float* from, int64_t size, Bfloat16* to);
  void (*to_bfloat16_stochastic)(const float* from, int64_t size, Bfloat16* to);
  void (*to_float32)(const Bfloat16* from, int64_t size, float* to);
  // These pack each two rows into one row of words. The even row's bfloat16 is in the low half, and
  // an odd number of rows is padded with zeros.
  void (*pair_rows)(MatrixView<const Bfloat16> from, int64_t rows, int64_t columns,
                    MatrixView<float> to);
  void (*round_and_pair_rows)(MatrixView<const float> from, int64_t rows, int64_t columns,
                              MatrixView<float> to);

  // Computes sums += factor * x.
  void (*add_scaled)(const float* x, float factor, int64_t size, float* sums);

  void (*norm)(const NormRow&, const float* bias, float* y);
  // Writes `dx`, and adds this row's contribution to `weight_grad`.
  void (*norm_backward)(const NormRow&, const float* dy, const float* residual_grad, float* dx,
                        float* weight_grad);
  void (*activate)(const float* x, int64_t size, ActivationOptions, float* y);
  void (*activate_backward)(const float* dy, const float* x, int64_t size, ActivationOptions,
                            float* dx);
  void (*sigmoid_gate)(const float* x, const float* gates, int64_t size, float* y);
  void (*apply_rope)(const float* x, const float* cos, const float* sin, int64_t pairs, float* y);
  void (*apply_interleaved_rope)(const float* x, const float* cos, const float* sin, int64_t pairs,
                                 float* y);
  // Replaces each value x by cap * tanh(x / cap).
  void (*soft_cap)(float* x, int64_t size, float cap);

  void (*causal_conv)(const ConvRow&, float* y);
  // Adds to the gradient of each input row, and to that of the weight, which is [taps, size].
  void (*causal_conv_backward)(const ConvRow&, const float* dy, float* const* input_grads,
                               MatrixView<float> weight_grad);
  // `final_state` is optional, and may be the initial one. `scratch` is aligned to a cache line,
  // and has room for one strip, which is `max_strip_width` floats for each row of the state.
  void (*delta_rule)(const DeltaHead&, MatrixView<float> y, float* final_state, float* scratch);
  // `scratch` has room for 2 + tokens / `state_checkpoint_tokens` strips of the state or of its
  // transpose, and `errors` for [tokens, value_size].
  void (*delta_rule_backward)(const DeltaHead&, const DeltaHeadGrads&, float* scratch,
                              float* errors);

  // Replaces each column of scores by the softmax of scale * scores. Column c sees the keys from
  // first[c] to last[c] inclusive, and its other keys get a probability of exactly 0.
  void (*softmax_columns)(const AttentionScores&, const std::int32_t* first,
                          const std::int32_t* last);
  // Converts `grads` in place from the gradient of the probabilities to that of the scores. The
  // probabilities of any sinks become the gradients of the sinks.
  void (*softmax_columns_backward)(const AttentionScores& probs, float* grads);

  float (*row_max)(const float* x, int64_t size);
  // Sets the values below `cut`, and those equal to it if `masks_equal`, to -infinity.
  void (*mask_below)(float* x, int64_t size, float cut, bool masks_equal);
  // Computes y = exp((x - shift) * scale) * factor and returns its sum. Pass a null `y` to get only
  // the sum.
  float (*exp_and_sum)(const float* x, int64_t size, float shift, float scale, float factor,
                       float* y);

  float (*sum_squares)(const float* x, int64_t size);
  void (*optimizer_step)(const OptimizerBlock&, const OptimizerStep&);
};

// The variants that this processor can run, fastest first.
std::vector<const SimdVariant*> supported_variants();

// Whether the variant multiplies bfloat16 faster than float32 on this processor.
bool bfloat16_is_faster(const SimdVariant& variant);

// Whether this processor has the instruction for dot products of bytes, at the variant's width.
bool has_vnni(const SimdVariant& variant);

}  // namespace rollmesh::kernels::cpu
