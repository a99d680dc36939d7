#pragma once

#include "model/modules/module_context.h"

namespace rollmesh::model {

// This rank's rows of a table that has a row for each token id, and that tp divides by id.
class TokenTable {
 public:
  TokenTable(const std::string& module, schema::SplitDim ids, const ModuleContext& context);

  // Returns a float32 row for each of `ids`. It is zeros if another rank has the id, so an
  // all-reduce gives every rank all the rows.
  [[nodiscard]] Tensor look_up(const Tensor& ids) const;
  // Adds each token's row of `grad` to the table's gradient, unless the table is frozen.
  void add_grads(const Tensor& ids, const Tensor& grad) const;
  // Rounds a factor to the type of the table's weights.
  [[nodiscard]] float round(double factor) const;

 private:
  // Returns a row of this rank's table for each of `ids`, and a [tokens, 1] mask of the tokens that
  // belong to other ranks, whose rows are arbitrary. Selecting only this rank's tokens would make
  // the host wait for the device to count them.
  [[nodiscard]] std::pair<Tensor, Tensor> find_rows(const Tensor& ids) const;

  const kernels::Kernels& kernels_;
  bool is_split_;
  Range own_ids_;
  kernels::Parameter table_;
};

}  // namespace rollmesh::model
