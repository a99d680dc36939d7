#pragma once

#include <deque>

#include "model/model.h"

namespace rollmesh::train {

// Sums the replicas' gradients into the slices that each one owns. A layer's gradient travels while
// the backward pass computes the next.
class GradientReducer {
 public:
  explicit GradientReducer(const model::Model& decoder) : decoder_(decoder) {}

  // Then replicas must have equally many backward passes. Otherwise only an update's last one
  // reduces, and they do not wait for each other until then.
  [[nodiscard]] bool reduces_every_pass() const;

  // Begins a backward pass that reduces, and returns what it must call after each layer.
  [[nodiscard]] model::AfterLayer begin_pass();
  // After an update's last pass, even if there was none.
  void finish();

 private:
  struct PendingReduce {
    const model::Bucket* bucket;
    model::Tensor sum;
    comm::ProcessGroup::Wait wait;
  };

  void after_layer(int64_t layer);
  void launch(const model::Bucket& bucket);
  void land(std::size_t keep);

  const model::Model& decoder_;
  std::deque<PendingReduce> flights_;
  bool has_begun_ = false;
};

}  // namespace rollmesh::train
