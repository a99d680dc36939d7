#pragma once

#include <vector>

#include "comm/collectives.h"
#include "kernels/kernels.h"
#include "spec/partition.h"

namespace rollmesh::model {

using kernels::Tensor;

struct Storage {
  bool bfloat16 = false;   // for the matrices that kernels read
  bool trainable = false;  // with float32 master weights and gradients
  // Layers take turns in two buffers, so each one's gradient must leave before the next but one.
  bool shard_gradients = false;
};

// Flat views of one of the partition's buckets.
struct Bucket {
  int64_t layer = spec::no_layer;
  Tensor values;
  Tensor grads;            // what this replica's passes add to
  kernels::Parameter own;  // the slice that this replica updates; only it has master weights
};

// The tensors of one replica of a model. They start as zeros.
class Weights {
 public:
  Weights(const spec::Model& model, const kernels::Kernels& kernels, Storage storage,
          comm::Collectives replicas);

  // Its parameters are undefined for a role that the model lacks.
  [[nodiscard]] kernels::Affine at(spec::Role role, int64_t layer = spec::no_layer) const;
  [[nodiscard]] const std::vector<Bucket>& buckets() const { return buckets_; }
  [[nodiscard]] const comm::Collectives& replicas() const { return replicas_; }
  [[nodiscard]] const Storage& storage() const { return storage_; }

  // Views of what this replica owns of a place, in the most exact copy. To read, or to fill.
  [[nodiscard]] std::vector<Tensor> owned(const spec::Place& place) const;
  // The same in other tensors, one per bucket and shaped as its slice.
  [[nodiscard]] std::vector<Tensor> owned(const spec::Place& place,
                                          const std::vector<Tensor>& slices) const;

  // All replicas call one of these. Each calls `change` on the slices that it owns, a bucket at a
  // time, and gives the others the result.
  void update(const std::function<void(std::size_t bucket)>& change);
  void finish_loading(int64_t version);

  // How many updates the weights have had.
  [[nodiscard]] int64_t version() const { return version_; }

 private:
  spec::Partition partition_;
  Storage storage_;
  comm::Collectives replicas_;
  std::vector<kernels::Parameter> blocks_;  // with no master weights
  std::vector<Bucket> buckets_;
  int64_t version_ = 0;
};

}  // namespace rollmesh::model
