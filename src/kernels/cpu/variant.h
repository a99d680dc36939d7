#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/options.h"

namespace rollmesh::kernels::cpu {

using Bfloat16 = std::uint16_t;

template <class T>
struct Rows {
  T* data = nullptr;
  int64_t stride = 0;
};

enum class Into {
  assign,  // c = sum
  add,     // c = c + sum
  resume,  // the sum goes on from c, as if it had never been interrupted
};

// The sums over k of a(row, k) * b(k, column), each a single chain in order of k.
struct Product {
  const float* a = nullptr;  // at a[row * a_row + k * a_step]
  int64_t a_row = 0;
  int64_t a_step = 1;
  // At b[column / panel * b_panel + k * b_step + column % panel]; readable to a whole vector.
  const float* b = nullptr;
  int64_t b_step = 0;
  int64_t b_panel = 0;
  Rows<float> c;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Into into = Into::assign;
};

// out(token, row) = the same chain over a(row, k) * b(token, k) [+ addend(token, row)]
struct Thin {
  Rows<const float> a;
  Rows<const float> b;
  Rows<const float> addend;
  Rows<float> out;
  int64_t rows = 0;    // a whole number of vectors
  int64_t tokens = 0;  // at most half a vector
  int64_t depth = 0;
};

// Attention scores with a row per key and a column per query.
struct Scores {
  float* data;
  int64_t keys;
  int64_t columns;  // a whole number of vectors, and the stride
  float scale;
};

// Optional pointers are null when absent.
struct NormRow {
  const float* x;
  const float* weight;
  int64_t size;
  NormOptions kind;
};

struct OptimizerBlock {
  float* master;
  float* grad;
  float* mean;
  float* square;
  int64_t size;
};

// The single-threaded arithmetic of one instruction set. `simd/` holds its one source.
struct Variant {
  const char* name;
  int64_t lanes;  // floats in a vector
  int64_t panel;  // columns that `multiply` covers in one pass

  void (*multiply)(const Product&);
  // The same, where each word of a and b holds two bfloat16. Null without a dot instruction.
  void (*multiply_pairs)(const Product&);
  void (*multiply_thin)(const Thin&);
  void (*multiply_thin_pairs)(const Thin&);

  // to(column, row) = from(row, column) [+ addend(column, row)]. Without an addend it moves bits.
  void (*transpose)(Rows<const float> from, int64_t rows, int64_t columns, Rows<const float> addend,
                    Rows<float> to);
  void (*copy)(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to);
  void (*narrow)(const float* from, int64_t size, Bfloat16* to);
  void (*narrow_weights)(const float* from, int64_t size, Bfloat16* to);
  void (*widen)(const Bfloat16* from, int64_t size, float* to);
  // Words with `low` in their low halves and the optional `high` in their high halves.
  void (*interleave)(const Bfloat16* low, const Bfloat16* high, int64_t size, float* to);

  void (*norm)(const NormRow&, const float* bias, float* y);
  // Adds the row's share to `weight_grad`.
  void (*norm_backward)(const NormRow&, const float* dy, const float* skip, float* dx,
                        float* weight_grad);
  void (*activate)(const float* x, int64_t size, ActivationOptions, float* y);
  void (*activate_backward)(const float* dy, const float* x, int64_t size, ActivationOptions,
                            float* dx);
  void (*rotate)(const float* x, const float* cos, const float* sin, int64_t pairs, float* y);

  // In place. Column c sees the keys from first[c] to last[c]; the others become exactly 0.
  void (*softmax_columns)(const Scores&, const std::int32_t* first, const std::int32_t* last);
  // Turns `grads` from the probabilities' gradient into the scores'.
  void (*softmax_columns_backward)(const Scores& probs, float* grads);

  float (*largest)(const float* x, int64_t size);
  // y = exp((x - shift) * scale) * factor; returns the sum of y, which is optional.
  float (*exponentiate)(const float* x, int64_t size, float shift, float scale, float factor,
                        float* y);

  float (*sum_squares)(const float* x, int64_t size);
  void (*optimize)(const OptimizerBlock&, const OptimizerStep&);
};

// Those that this processor runs, fastest first.
std::vector<const Variant*> supported_variants();

// Whether the variant multiplies bfloat16 faster than float32 on this processor.
bool bfloat16_is_faster(const Variant& variant);

}  // namespace rollmesh::kernels::cpu
