#pragma once

#include "kernels/cpu/simd/row_ops.h"

// The causal convolution and the gated delta rule. The rule's columns are independent of each
// other, so it takes a strip of columns that fits the L1 cache through all tokens, and then the
// next strip. Each column is a lane, and its sums run over the rows in order.
namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

inline Vec sum_taps(const ConvRow& row, int64_t at, int64_t count) {
  Vec sum = {};
  for (int64_t tap = 0; tap < row.taps; ++tap) {
    sum = multiply_add(load(row.inputs[tap] + at, count),
                       load(row.weight.data + (tap * row.weight.stride) + at, count), sum);
  }
  return sum;
}

inline void causal_conv(const ConvRow& row, float* y) {
  for_each_vector(row.size, [&](int64_t at, int64_t count) {
    const Vec sum = sum_taps(row, at, count);
    store(y + at, sum * activation_sigmoid(sum, {1, 0, false}), count);
  });
}

inline void causal_conv_backward(const ConvRow& row, const float* dy, float* const* input_grads,
                                 MatrixView<float> weight_grad) {
  for_each_vector(row.size, [&](int64_t at, int64_t count) {
    const Vec sum = sum_taps(row, at, count);
    const Vec sigmoid = activation_sigmoid(sum, {1, 0, false});
    const Vec grad = load(dy + at, count) * multiply_add(sum * sigmoid, 1 - sigmoid, sigmoid);
    const auto add_product = [&](float* to, const float* factor) {
      store(to + at, multiply_add(grad, load(factor + at, count), load(to + at, count)), count);
    };
    for (int64_t tap = 0; tap < row.taps; ++tap) {
      add_product(input_grads[tap], row.weight.data + (tap * row.weight.stride));
      add_product(weight_grad.data + (tap * weight_grad.stride), row.inputs[tap]);
    }
  });
}

// With 16 registers, a wider strip's sums and factors would not fit them.
inline constexpr int64_t strip_vectors = lanes == 16 ? 4 : 2;
inline constexpr int64_t strip_width = strip_vectors * lanes;
static_assert(strip_width <= max_strip_width);

// A value for each column of a strip. Columns past the matrix's end are 0.
struct StripRow {
  Vec parts[strip_vectors];  // NOLINT(modernize-avoid-c-arrays): see vector.h on std::array
};

// Returns the row whose vectors are `combine` of those of `rows`.
template <class Combine, class... Rows>
[[gnu::always_inline]] inline StripRow map_row(const Combine& combine, const Rows&... rows) {
  StripRow result;
#pragma GCC unroll 4
  for (int64_t part = 0; part < strip_vectors; ++part)
    result.parts[part] = combine(rows.parts[part]...);
  return result;
}

inline StripRow operator+(const StripRow& a, const StripRow& b) {
  return map_row([](Vec x, Vec y) { return x + y; }, a, b);
}
inline StripRow operator-(const StripRow& a, const StripRow& b) {
  return map_row([](Vec x, Vec y) { return x - y; }, a, b);
}
inline StripRow operator*(const StripRow& a, const StripRow& b) {
  return map_row([](Vec x, Vec y) { return x * y; }, a, b);
}
inline StripRow operator*(const StripRow& row, float factor) {
  return map_row([factor](Vec x) { return x * factor; }, row);
}

// Returns sum + row * factor.
[[gnu::always_inline]] inline StripRow add_scaled(const StripRow& sum, const StripRow& row,
                                                  float factor) {
  const Vec factors = splat(factor);
  return map_row([factors](Vec x, Vec y) { return multiply_add(y, factors, x); }, sum, row);
}

inline float sum_row(const StripRow& row) {
  Vec sum = {};
  for (const Vec& part : row.parts) sum += part;
  return sum_lanes(sum);
}

// A token's row of a matrix.
template <class T>
T* row_of(MatrixView<T> matrix, int64_t token) {
  return matrix.data + (token * matrix.stride);
}

// Consecutive tokens' rows lie too far apart for the processor to prefetch them by itself.
inline void prefetch_row(const float* row, int64_t size) {
  for (int64_t at = 0; at < size; at += 16) __builtin_prefetch(row + at);
}

// A strip of a state, of its gradient, or of the transpose of either.
class Strip {
 public:
  // The strip starts at column `first` of a matrix that has `columns` columns.
  Strip(float* scratch, int64_t rows, int64_t first, int64_t columns)
      : values_(reinterpret_cast<StripRow*>(scratch)),
        rows_(rows),
        first_(first),
        columns_(columns) {}

  // These read and write the strip's columns of any row that is as long as the matrix's.
  [[nodiscard]] StripRow read(const float* row) const {
    StripRow result = {};
    for_each_part([&](int64_t part, int64_t at, int64_t count) {
      result.parts[part] = load(row + at, count);
    });
    return result;
  }
  void write(float* row, const StripRow& values) const {
    for_each_part([&](int64_t part, int64_t at, int64_t count) {
      store(row + at, values.parts[part], count);
    });
  }
  void add_to(float* row, const StripRow& values) const { write(row, read(row) + values); }
  void prefetch(const float* row) const {
    prefetch_row(row + first_, scalar_min(strip_width, columns_ - first_));
  }

  // A null matrix stands for zeros.
  void assign(const float* matrix) {
    for (int64_t row = 0; row < rows_; ++row)
      values_[row] = matrix != nullptr ? read(matrix + (row * columns_)) : StripRow{};
  }
  void assign_transposed(const float* matrix) {
    assign(nullptr);
    for (int64_t column = 0;
         matrix != nullptr && column < scalar_min(strip_width, columns_ - first_); ++column) {
      for (int64_t row = 0; row < rows_; ++row)
        values_[row].parts[column / lanes][column % lanes] =
            matrix[((first_ + column) * rows_) + row];
    }
  }
  void copy_to(float* matrix) const {
    for (int64_t row = 0; row < rows_; ++row) write(matrix + (row * columns_), values_[row]);
  }

  // The scratch memory after the strip holds copies of it, which are numbered from 1.
  void save_checkpoint(int64_t number) {
    std::memcpy(values_ + (number * rows_), values_, rows_ * sizeof(StripRow));
  }
  // Each column's dot product with that column of a checkpoint.
  [[nodiscard]] StripRow dot_checkpoint(int64_t number) const {
    StripRow sum = {};
    for (int64_t row = 0; row < rows_; ++row)
      sum = sum + (values_[row] * values_[(number * rows_) + row]);
    return sum;
  }

  // Returns strip^T * probe, with the bits that `step` gives.
  [[nodiscard]] StripRow multiply(const float* probe) const {
    StripRow sum = {};
    for (int64_t row = 0; row < rows_; ++row) sum = add_scaled(sum, values_[row], probe[row]);
    return sum;
  }

  // The matrix column * row, where `column` has a value for each row of the strip.
  struct Outer {
    const float* column;
    StripRow row;
  };
  struct Products {
    StripRow first;
    StripRow second;
  };

  // Sets the strip to decay * strip + update, and returns strip^T times each of the two probes.
  Products step(float decay, const Outer& update, const float* first, const float* second) {
    StripRow first_sum = {};
    StripRow second_sum = {};
    const StripRow added = update.row;
    for (int64_t row = 0; row < rows_; ++row) {
      const StripRow values = add_scaled(values_[row] * decay, added, update.column[row]);
      put(row, values);
      first_sum = add_scaled(first_sum, values, first[row]);
      second_sum = add_scaled(second_sum, values, second[row]);
    }
    return {first_sum, second_sum};
  }
  // The same with two updates and one probe.
  StripRow step(float decay, const Outer& first, const Outer& second, const float* probe) {
    StripRow sum = {};
    const StripRow first_added = first.row;
    const StripRow second_added = second.row;
    for (int64_t row = 0; row < rows_; ++row) {
      const StripRow values =
          add_scaled(add_scaled(values_[row] * decay, first_added, first.column[row]), second_added,
                     second.column[row]);
      put(row, values);
      sum = add_scaled(sum, values, probe[row]);
    }
    return sum;
  }

 private:
  // A copy of the whole struct would go through the stack.
  [[gnu::always_inline]] void put(int64_t row, const StripRow& values) {
#pragma GCC unroll 4
    for (int64_t part = 0; part < strip_vectors; ++part)
      values_[row].parts[part] = values.parts[part];
  }

  template <class Body>
  [[gnu::always_inline]] void for_each_part(const Body& body) const {
#pragma GCC unroll 4
    for (int64_t part = 0; part < strip_vectors; ++part) {
      const int64_t at = first_ + (part * lanes);
      if (at < columns_) body(part, at, columns_ - at);
    }
  }

  StripRow* values_;
  int64_t rows_;
  int64_t first_;
  int64_t columns_;
};

// Takes a strip of the state through all tokens, and calls `visit(token, error, output)` after
// each. A token's error is its value less what the decayed state recalls for its key.
template <class Visit>
void sweep_forward(const DeltaHead& head, Strip& strip, const Visit& visit) {
  strip.assign(head.initial_state);
  StripRow recalled = strip.multiply(head.keys.data);
  for (int64_t token = 0; token < head.tokens; ++token) {
    const int64_t next = scalar_min(token + 1, head.tokens - 1);
    prefetch_row(row_of(head.queries, next), head.key_size);
    prefetch_row(row_of(head.keys, scalar_min(token + 2, head.tokens - 1)), head.key_size);
    strip.prefetch(row_of(head.values, next));
    const StripRow error = strip.read(row_of(head.values, token)) - (recalled * head.decays[token]);
    const Strip::Products products =
        strip.step(head.decays[token], {row_of(head.keys, token), error * head.betas[token]},
                   row_of(head.queries, token), row_of(head.keys, next));
    recalled = products.second;
    visit(token, error, products.first);
  }
}

inline void delta_rule(const DeltaHead& head, MatrixView<float> y, float* final_state,
                       float* scratch) {
  for (int64_t first = 0; first < head.value_size; first += strip_width) {
    Strip strip(scratch, head.key_size, first, head.value_size);
    sweep_forward(head, strip, [&](int64_t token, const StripRow&, const StripRow& output) {
      strip.write(row_of(y, token), output);
    });
    if (final_state != nullptr) strip.copy_to(final_state);
  }
}

// The backward pass keeps no state for each token. With G for the gradient of the state S after a
// token, and primes for the next token's values,
//
//   G = decay' * (G' - key' * dvalue'^T) + query * dy^T,   dvalue = beta * G^T key.
//
// This function gives everything that is a sum over the state's rows. The gradient of the decay's
// logarithm is <G, S> - value . dvalue, and the token before has that plus its output . dy as its
// own <G, S>. Rounding errors add up along that chain, so it starts anew at each checkpoint.
inline void differentiate_values(const DeltaHead& head, const DeltaHeadGrads& grads, Strip strip,
                                 MatrixView<float> errors) {
  const int64_t last = head.tokens - 1;
  const auto checkpoint_after = [&](int64_t token) {
    return (last - token) % state_checkpoint_tokens == 0
               ? 1 + ((last - token) / state_checkpoint_tokens)
               : 0;
  };
  sweep_forward(head, strip, [&](int64_t token, const StripRow& error, const StripRow&) {
    strip.write(row_of(errors, token), error);
    if (checkpoint_after(token) > 0) strip.save_checkpoint(checkpoint_after(token));
  });
  strip.assign(grads.final_state);
  float decay = 1;
  Strip::Outer removed = {head.keys.data, {}};
  StripRow overlap = {};
  for (int64_t token = last; token >= 0; --token) {
    const int64_t before = token > 0 ? token - 1 : 0;
    prefetch_row(row_of(head.queries, before), head.key_size);
    prefetch_row(row_of(head.keys, before), head.key_size);
    strip.prefetch(row_of(grads.dy, before));
    strip.prefetch(row_of(grads.output, token));
    strip.prefetch(row_of(head.values, token));
    const StripRow dy = strip.read(row_of(grads.dy, token));
    const StripRow update_grad =
        strip.step(decay, removed, {row_of(head.queries, token), dy}, row_of(head.keys, token));
    const StripRow value_grad = update_grad * head.betas[token];
    strip.write(row_of(grads.values, token), value_grad);
    grads.betas[token] += sum_row(update_grad * strip.read(row_of(errors, token)));
    overlap = checkpoint_after(token) > 0
                  ? strip.dot_checkpoint(checkpoint_after(token))
                  : overlap + (strip.read(row_of(grads.output, token)) * dy);
    overlap = overlap - (strip.read(row_of(head.values, token)) * value_grad);
    grads.log_decays[token] += sum_row(overlap);
    decay = head.decays[token];
    removed = {row_of(head.keys, token), value_grad * -decay};
  }
  strip.step(decay, removed, head.keys.data, head.keys.data);
  strip.copy_to(grads.initial_state);
}

// The queries' and keys' gradients are sums over the state's columns. Once the errors and the
// values' gradients are known, S and G evolve element by element, so this function replays both in
// transposed form, where those sums run over rows.
inline void differentiate_keys(const DeltaHead& head, const DeltaHeadGrads& grads, Strip strip,
                               MatrixView<float> errors) {
  const int64_t last = head.tokens - 1;
  strip.assign_transposed(head.initial_state);
  StripRow recall_grad = strip.multiply(grads.values.data);
  for (int64_t token = 0; token <= last; ++token) {
    const int64_t next = scalar_min(token + 1, last);
    prefetch_row(row_of(grads.dy, next), head.value_size);
    prefetch_row(row_of(grads.values, scalar_min(token + 2, last)), head.value_size);
    strip.prefetch(row_of(head.keys, next));
    strip.prefetch(row_of(grads.keys, next));
    strip.prefetch(row_of(grads.queries, token));
    strip.add_to(row_of(grads.keys, token), recall_grad * -head.decays[token]);
    const Strip::Products products = strip.step(
        head.decays[token],
        {row_of(errors, token), strip.read(row_of(head.keys, token)) * head.betas[token]},
        row_of(grads.dy, token), row_of(grads.values, next));
    strip.add_to(row_of(grads.queries, token), products.first);
    recall_grad = products.second;
  }
  strip.assign_transposed(grads.final_state);
  float decay = 1;
  Strip::Outer removed = {grads.values.data, {}};
  for (int64_t token = last; token >= 0; --token) {
    const int64_t before = token > 0 ? token - 1 : 0;
    prefetch_row(row_of(grads.dy, before), head.value_size);
    prefetch_row(row_of(grads.values, token), head.value_size);
    strip.prefetch(row_of(head.queries, before));
    strip.prefetch(row_of(head.keys, token));
    strip.prefetch(row_of(grads.keys, token));
    const StripRow update_grad = strip.step(
        decay, removed, {row_of(grads.dy, token), strip.read(row_of(head.queries, token))},
        row_of(errors, token));
    strip.add_to(row_of(grads.keys, token), update_grad * head.betas[token]);
    decay = head.decays[token];
    removed = {row_of(grads.values, token), strip.read(row_of(head.keys, token)) * -decay};
  }
}

inline void delta_rule_backward(const DeltaHead& head, const DeltaHeadGrads& grads, float* scratch,
                                float* errors) {
  for (int64_t first = 0; first < head.value_size; first += strip_width)
    differentiate_values(head, grads, {scratch, head.key_size, first, head.value_size},
                         {errors, head.value_size});
  for (int64_t first = 0; first < head.key_size; first += strip_width)
    differentiate_keys(head, grads, {scratch, head.value_size, first, head.key_size},
                       {errors, head.value_size});
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
