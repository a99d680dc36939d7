#pragma once

#include <deque>
#include <map>

#include "spec/plan.h"
#include "train/loss.h"
#include "train/packer.h"
#include "train/reducer.h"

namespace rollmesh::train {

// A replica's sums for an update, or all of theirs. Its loss is `loss / denominator`, and its
// gradient is divided likewise.
struct Sums {
  double loss = 0;
  double denominator = 0;
  double log_prob_gap = 0;  // the largest difference from the sampler's
  int64_t fed_tokens = 0;

  void add(const Sums& more);
};

// Adds the gradients of an update's groups to the weights, a micro-batch at a time. Nothing is
// divided yet, so it can start before the update's size is known.
class Accumulator {
 public:
  Accumulator(const model::Decoder& decoder, const spec::Layout& layout,
              const model::Distribution& distribution, const Loss& loss);

  // The group must stay where it is until `finish`. It never waits for another replica.
  void add(spec::Group& group, const Check& check);
  // All replicas call it. Afterwards each holds the sum of their gradients, for what it owns.
  Sums finish(const Check& check);

 private:
  void run_next(bool is_last, const Check& check);
  void backward(const Piece& piece, model::Tape tape, bool reduces);

  const model::Decoder& decoder_;
  model::Head head_;
  const Loss& loss_;
  bool recompute_;
  Packer packer_;
  Reducer reducer_;
  std::deque<MicroBatch> waiting_;
  std::map<const spec::Sample*, double> token_weights_;
  Sums sums_;
};

}  // namespace rollmesh::train
