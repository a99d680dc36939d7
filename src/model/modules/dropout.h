#pragma once

#include "model/modules/module_context.h"

namespace rollmesh::model {

// Returns the random odd number that `counters` determine, as a key of a token or a column.
std::int32_t make_dropout_key(std::initializer_list<int64_t> counters);

// Dropout on the input of one layer's LoRA adapters. Whether a value is dropped depends only on the
// keys of its token and its column, so no placement, packing or recomputation changes it.
class Dropout {
 public:
  // `columns` are those of the layer's input that this rank has.
  Dropout(const kernels::Kernels& kernels, const std::string& module, Range columns, double rate);

  // Returns `x` with the dropped values set to 0. The caller multiplies by `gain`.
  [[nodiscard]] Tensor apply(const Tensor& x, const Tensor& token_keys) const;
  [[nodiscard]] float gain() const { return gain_; }

 private:
  Tensor column_keys_;
  std::int32_t threshold_;
  float gain_;
};

}  // namespace rollmesh::model
