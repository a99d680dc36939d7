#pragma once

#include <functional>
#include <map>

#include "spec/plan.h"
#include "train/loss.h"
#include "train/packer.h"

namespace rollmesh::train {

// An update's sums. Its loss is `loss / denominator`, and its gradient is divided likewise.
struct Sums {
  double loss = 0;
  double denominator = 0;
  double log_prob_gap = 0;  // the largest difference from the sampler's
  int64_t fed_tokens = 0;
};

// Adds the gradients of an update's groups to the weights, a micro-batch at a time. Nothing is
// divided yet, so it can start before the update's size is known.
class Accumulator {
 public:
  // Called before each pass; it may throw to cancel.
  using Check = std::function<void()>;

  Accumulator(const model::Decoder& decoder, const spec::Layout& layout,
              const model::Distribution& distribution, const Loss& loss);

  // The group must stay where it is until `finish`.
  void add(spec::Group& group, const Check& check);
  Sums finish(const Check& check);

 private:
  void run(const MicroBatch& batch, const Check& check);
  void backward(const Piece& piece, model::Tape tape);

  const model::Decoder& decoder_;
  model::Head head_;
  const Loss& loss_;
  bool recompute_;
  Packer packer_;
  std::map<const spec::Sample*, double> token_weights_;
  Sums sums_;
};

}  // namespace rollmesh::train
