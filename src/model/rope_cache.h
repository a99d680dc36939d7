#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "schema/model/rope.h"

namespace rollmesh::model {

// The cosines and sines of a model's rotary embeddings, on the device, for the positions that have
// been used so far.
class RopeCache {
 public:
  // The cache keeps references to both arguments.
  RopeCache(const std::vector<schema::RopeSpec>& ropes, const kernels::Kernels& kernels)
      : ropes_(ropes), kernels_(kernels) {}

  // Returns each embedding's rows for `positions`, all of which are less than `end`. They are
  // [tokens], or [tokens, pairs] if each pair has a position of its own.
  std::vector<kernels::RopeTable> look_up(const kernels::Tensor& positions, int64_t end);

 private:
  const std::vector<schema::RopeSpec>& ropes_;
  const kernels::Kernels& kernels_;
  std::vector<kernels::RopeTable> tables_;
  int64_t length_ = 0;
};

}  // namespace rollmesh::model
