#pragma once

#include "schema/model/modules.h"

namespace rollmesh::schema {

// Per-layer embeddings, which give each layer an input of its own for every token:
//
//     (table[id] * sqrt(width) + norm(projection(embedding) / sqrt(hidden))) / sqrt(2)
//
// The table and the projection have `width()` values for each layer, side by side. The inputs are
// computed with the embedding, and travel beside the residual stream to their layers' stages.
struct PerLayerInputSpec {
  std::string table;
  int64_t rows = 0;        // of the table, which tensor parallelism divides by row
  std::string projection;  // every tensor-parallel rank holds all of it
  NormSpec norm;

  [[nodiscard]] int64_t width() const { return norm.width; }
  [[nodiscard]] SplitDim rows_dim() const { return SplitDim::features(rows); }
  // LoRA leaves all of these weights frozen.
  [[nodiscard]] std::vector<ParamSpec> params(int64_t hidden, int64_t layers) const;
};

}  // namespace rollmesh::schema
