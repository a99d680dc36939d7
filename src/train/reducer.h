#pragma once

#include <deque>

#include "model/decoder.h"

namespace rollmesh::train {

// Sums the replicas' gradients into the slices that each one owns. A layer's gradient travels while
// the backward pass computes the next.
//
// Replicas need not have equally many passes. They vote before each one that reduces, and those
// that have none left take part with what they hold.
class Reducer {
 public:
  explicit Reducer(const model::Decoder& decoder) : decoder_(decoder) {}

  // Otherwise only an update's last pass does, and replicas do not wait for each other until then.
  [[nodiscard]] bool reduces_every_pass() const;

  // Begins a backward pass that reduces, and returns what it must call after each layer.
  [[nodiscard]] model::AfterLayer begin_pass();
  // After an update's last pass.
  void finish();
  // Instead of either: the others then throw from theirs.
  void give_up() const;

 private:
  struct Flight {
    const model::Bucket* bucket;
    model::Tensor sum;
    comm::Collectives::Wait wait;
  };

  [[nodiscard]] bool is_alone() const;
  // Returns whether any replica has a pass.
  bool vote(bool has_pass) const;  // NOLINT(*-nodiscard)
  void after_layer(int64_t layer);
  void launch(const model::Bucket& bucket);
  void land(std::size_t keep);

  const model::Decoder& decoder_;
  std::deque<Flight> flights_;
};

}  // namespace rollmesh::train
