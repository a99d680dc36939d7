#pragma once

#include <array>
#include <vector>

#include "kernels/kernels.h"
#include "model/parallel_context.h"
#include "schema/parallel/flat_layout.h"

namespace rollmesh::model {

using kernels::Tensor;

struct StorageOptions {
  bool bfloat16 = false;   // for the matrices that kernels read
  bool trainable = false;  // with float32 master weights and gradients
  // Layers take turns in two buffers, so each one's gradient must leave before the next but one.
  bool shard_gradients = false;
  bool shard_weights = false;  // likewise for their values, which come from their owners
};

// Flat views of one of the partition's buckets.
struct Bucket {
  int64_t layer = schema::no_layer;
  Tensor values;
  Tensor grads;            // what this replica's passes add to
  kernels::Parameter own;  // the slice that this replica updates; only it has master weights
};

// That of weights which are not whole, and so must not be used.
inline constexpr int64_t no_version = -1;

// A patch of these flat tensors, as a matrix.
Tensor view_slice(const std::vector<Tensor>& tensors, const schema::ParamSlice& patch);

// The tensors of one worker's shard of a model. Layers count from the shard's first.
class Weights {
 public:
  Weights(const schema::ModelSpec& model, const schema::Shard& shard,
          const kernels::Kernels& kernels, StorageOptions storage, const ParallelContext& team);

  // Its parameters are undefined for a role that the shard lacks.
  [[nodiscard]] kernels::WeightAndBias at(schema::Role role,
                                          int64_t layer = schema::no_layer) const;
  [[nodiscard]] kernels::Parameter find(schema::Role role, int64_t layer, schema::Form form) const;
  [[nodiscard]] const std::vector<Bucket>& buckets() const { return buckets_; }
  [[nodiscard]] const StorageOptions& storage() const { return storage_; }

  // What the patches of `schema::list_resident` lie in.
  [[nodiscard]] std::vector<Tensor> resident() const;
  // And those of `schema::list_owned`, in the most exact copy.
  [[nodiscard]] std::vector<Tensor> owned() const;
  // The gradients that this worker owns, but for those of which another has a copy that counts.
  [[nodiscard]] std::vector<Tensor> distinct_grads() const;

  // To be called before a layer is used. With sharded weights all replicas call it, and the layer
  // that is to come `next`, if there is such a one, sets out too.
  void fetch(int64_t layer, int64_t next) const;
  // A stage's workers all call it, once for each time that the gradients are reduced. It adds up
  // the parts that they have of the gradient of values which they share.
  void sum_shared_grads(int64_t layer) const;

  // All replicas call one of these. Each calls `change` on the slices that it owns, a bucket at a
  // time, and gives the others the result.
  void update(const std::function<void(std::size_t bucket)>& change);
  void finish_loading(int64_t version);

  // How many updates the weights have had.
  [[nodiscard]] int64_t version() const { return version_; }
  void begin_loading() { version_ = no_version; }

 private:
  // One of the two buffers in which layers take turns.
  struct GatherBuffer {
    int64_t layer = schema::no_layer;
    std::vector<comm::ProcessGroup::Wait> arrivals;
  };

  [[nodiscard]] bool is_gathered(int64_t layer) const {
    return storage_.shard_weights && layer != schema::no_layer;
  }
  void send_for(int64_t layer) const;

  const kernels::Kernels& kernels_;
  const ParallelContext& team_;
  int64_t layers_;
  schema::FlatLayout partition_;
  StorageOptions storage_;
  std::vector<kernels::Parameter> blocks_;  // with no master weights
  std::vector<Bucket> buckets_;
  mutable std::array<GatherBuffer, 2> turns_;
  int64_t version_ = no_version;
};

}  // namespace rollmesh::model
