#pragma once

#include <map>

#include "spec/plan.h"
#include "train/loss.h"
#include "train/pipeline.h"
#include "train/reducer.h"

namespace rollmesh::train {

// A worker's part of the sums for an update, or all of theirs. Its loss is `loss / denominator`,
// and its gradient is divided likewise.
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

  // All of a replica's workers call each. Once the command is cancelled they skip what is left, and
  // the result means nothing.
  //
  // The group must stay where it is until `finish`. It never waits for another replica.
  void add(spec::Group& group);
  // All replicas call it. Afterwards each holds the sum of their gradients, for what it owns.
  Sums finish();

 private:
  void run_waiting(bool ends_update);
  [[nodiscard]] bool has_batch(int64_t index) const;
  [[nodiscard]] const MicroBatch& batch(int64_t index) const;
  void forward(const MicroBatch& batch, Streams& streams);
  Streams backward(const MicroBatch& batch, const Streams& grads, bool reduces);
  [[nodiscard]] model::Tensor differentiate(const Piece& piece, const model::Tensor& output);

  const model::Decoder& decoder_;
  model::Head head_;
  const Loss& loss_;
  bool recompute_;
  Packer packer_;
  Reducer reducer_;
  std::vector<MicroBatch> waiting_;
  MicroBatch idle_;                // for a replica that keeps in step with a busier one
  model::SharedKeys shared_keys_;  // of the newest cut group, until its last piece has gone forward
  std::map<const Piece*, model::Tape> tapes_;
  std::map<const spec::Sample*, double> token_weights_;
  Sums sums_;
};

}  // namespace rollmesh::train
