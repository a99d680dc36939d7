#include "kernels/cpu/simd/convert.h"
#include "kernels/cpu/simd/delta_net.h"
#include "kernels/cpu/simd/matmul.h"
#include "kernels/cpu/simd/optimizer.h"
#include "kernels/cpu/simd/quantized_matmul.h"
#include "kernels/cpu/simd/row_ops.h"
#include "kernels/cpu/simd/skinny_matmul.h"
#include "kernels/cpu/simd/softmax.h"

namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// The table is constant-initialised, so no code compiled for this instruction set runs at start-up,
// before the processor is known to support it.
extern constinit const SimdVariant variant = {
    .name = ROLLMESH_VARIANT_NAME,
    .lanes = lanes,
    .panel_width = panel_width,
    .matmul = matmul<false>,
#if ROLLMESH_PAIRS
    .matmul_pairs = matmul<true>,
    .skinny_matmul = skinny_matmul<Word::single>,
    .skinny_matmul_pairs = skinny_matmul<Word::pair>,
#else
    .skinny_matmul = skinny_matmul<Word::single>,
    .skinny_matmul_bfloat16 = skinny_matmul<Word::bfloat16>,
#endif
    .quantized_matmul = quantized_matmul<false>,
#if ROLLMESH_MULTIPLIES_BYTES
    .quantized_matmul_vnni = quantized_matmul<true>,
#endif
    .quantize_int8 = quantize_int8,
    .quantize_int4 = quantize_int4,
    .dequantize = dequantize,
    .transpose = transpose,
    .copy = copy,
    .to_bfloat16 = to_bfloat16,
    .to_bfloat16_stochastic = to_bfloat16_stochastic,
    .to_float32 = to_float32,
    .pair_rows = pair_rows<Bfloat16>,
    .round_and_pair_rows = pair_rows<float>,
    .add_scaled = add_scaled,
    .norm = norm,
    .norm_backward = norm_backward,
    .activate = activate,
    .activate_backward = activate_backward,
    .sigmoid_gate = sigmoid_gate,
    .apply_rope = apply_rope,
    .apply_interleaved_rope = apply_interleaved_rope,
    .soft_cap = soft_cap,
    .causal_conv = causal_conv,
    .causal_conv_backward = causal_conv_backward,
    .delta_rule = delta_rule,
    .delta_rule_backward = delta_rule_backward,
    .softmax_columns = softmax_columns,
    .softmax_columns_backward = softmax_columns_backward,
    .row_max = row_max,
    .mask_below = mask_below,
    .exp_and_sum = exp_and_sum,
    .sum_squares = sum_squares,
    .optimizer_step = optimizer_step,
};

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
