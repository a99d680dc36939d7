#include "kernels/cpu/simd/convert.h"
#include "kernels/cpu/simd/multiply.h"
#include "kernels/cpu/simd/optimizer.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/softmax.h"
#include "kernels/cpu/simd/thin.h"

namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// Constant-initialised, so none of this file's instructions runs before the variant is chosen.
extern constinit const Variant variant = {
    .name = ROLLMESH_VARIANT_NAME,
    .lanes = lanes,
    .panel = panel,
    .multiply = multiply<false>,
#if ROLLMESH_PAIRS
    .multiply_pairs = multiply<true>,
    .multiply_thin = multiply_thin<false>,
    .multiply_thin_pairs = multiply_thin<true>,
#else
    .multiply_thin = multiply_thin<false>,
#endif
    .transpose = transpose,
    .copy = copy,
    .narrow = narrow,
    .narrow_weights = narrow_weights,
    .widen = widen,
    .interleave = interleave,
    .norm = norm,
    .norm_backward = norm_backward,
    .activate = activate,
    .activate_backward = activate_backward,
    .rotate = rotate,
    .softmax_columns = softmax_columns,
    .softmax_columns_backward = softmax_columns_backward,
    .largest = largest,
    .exponentiate = exponentiate,
    .sum_squares = sum_squares,
    .optimize = optimize,
};

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
