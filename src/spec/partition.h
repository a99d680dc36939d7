#pragma once

#include <vector>

#include "spec/weights.h"

namespace rollmesh::spec {

// Weights that lie end to end in one flat tensor: a layer's matrices, the other matrices, or all
// the vectors.
struct Block {
  int64_t layer = no_layer;
  bool holds_matrices = true;
  int64_t size = 0;
};

// Consecutive values of a block.
struct Place {
  int64_t block = 0;
  Range values;
};

// How a model's values are laid out, and which of its data-parallel replicas owns each. Blocks are
// cut into buckets, the units of collectives, and every replica owns an equal slice of every
// bucket. Zeros pad them, so nothing has to divide evenly.
class Partition {
 public:
  Partition(const Model& model, int64_t replicas);

  [[nodiscard]] const std::vector<Weight>& weights() const { return weights_; }
  [[nodiscard]] const std::vector<Block>& blocks() const { return blocks_; }
  [[nodiscard]] const std::vector<Place>& buckets() const { return buckets_; }

  // `weight` is an index into `weights()`.
  [[nodiscard]] Place place(int64_t weight) const { return places_[weight]; }
  [[nodiscard]] Place place(int64_t weight, const Part& part) const;

  // What a replica owns of a place: a piece of each bucket, if any, in order.
  struct Piece {
    int64_t bucket;
    Range in_place;
    Range in_slice;
  };
  [[nodiscard]] std::vector<Piece> pieces(const Place& place, int64_t replica) const;
  // The same of a whole bucket, counted from its block's start.
  [[nodiscard]] Range slice(const Place& bucket, int64_t replica) const;

 private:
  int64_t replicas_;
  std::vector<Weight> weights_;
  std::vector<Place> places_;
  std::vector<Block> blocks_;
  std::vector<Place> buckets_;
};

// The most values in a bucket, give or take padding, where there are several replicas. Collectives
// copy a bucket at a time.
inline constexpr int64_t bucket_values = int64_t{8} * 1024 * 1024;

}  // namespace rollmesh::spec
