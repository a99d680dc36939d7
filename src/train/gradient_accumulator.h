#pragma once

#include <map>

#include "schema/parallel/placement.h"
#include "train/gradient_reducer.h"
#include "train/loss.h"
#include "train/pipeline.h"
#include "train/token_outputs.h"

namespace rollmesh::train {

// Adds the gradients of an update's groups to the weights, a micro-batch at a time. Nothing is
// divided yet, so it can start before the update's size is known.
//
// On kernels that are not exact, another call's outputs differ from the trainer's by rounding. So
// wherever that call had the same weights, the loss gets the trainer's own output in their place.
class GradientAccumulator {
 public:
  GradientAccumulator(const model::Model& decoder, const schema::CallOptions& layout,
                      const model::Distribution& distribution, const Loss& loss);

  // All of a replica's workers call each. Once the command is cancelled they skip what is left, and
  // the result means nothing.
  //
  // The group must stay where it is until `finish`. It never waits for another replica.
  void add(const schema::Group& group);
  // For the rest of this update. It must be of these weights.
  void reuse(std::shared_ptr<model::ActivationCache> memo) { memo_ = std::move(memo); }
  // Whether the weights are still those of the starting model, whatever their version.
  void set_is_starting_model(bool value) { is_starting_model_ = value; }
  // All replicas call it. Afterwards each holds the sum of their gradients, for what it owns.
  LossStats finish();
  // Those of the last update's outputs that stood in for old ones.
  TokenOutputs take_old_outputs() { return std::exchange(old_outputs_, {}); }

  // The outputs for the samples whose part is at least `least`, from the very passes that an update
  // on these groups would make, so they round alike. All replicas call it, at any time.
  [[nodiscard]] TokenOutputs score(std::span<const schema::Group* const> groups,
                                   Participation least) const;

 private:
  struct Member {
    std::span<SampleSums> group;
    std::size_t position;
    const std::vector<float>* old;  // null if its present outputs are its old ones
  };

  [[nodiscard]] Packer make_packer() const;
  [[nodiscard]] std::vector<const schema::Sample*> select(const schema::Group& group,
                                                          Participation least) const;
  [[nodiscard]] const std::vector<float>* find_old(const schema::Sample& sample) const;
  [[nodiscard]] bool is_own_reference() const;
  [[nodiscard]] LossInput make_token(const TokenOrigin& origin, model::HeadOutput reading) const;
  void run_waiting(bool ends_update);
  [[nodiscard]] bool has_batch(int64_t index) const;
  [[nodiscard]] const MicroBatch& batch(int64_t index) const;
  void forward(const MicroBatch& batch, Residuals& streams);
  void add_outputs(const PackedInput& piece, const model::Tape& tape);
  Residuals backward(const MicroBatch& batch, const Residuals& grads, bool reduces);
  [[nodiscard]] model::Tensor differentiate(const PackedInput& piece, const model::Tape& tape);

  const model::Model& decoder_;
  std::unique_ptr<model::OutputHead> head_;
  const Loss& loss_;
  schema::CallOptions layout_;
  bool is_starting_model_ = false;
  Packer packer_;
  GradientReducer reducer_;
  std::vector<MicroBatch> waiting_;
  MicroBatch idle_;  // for a replica that keeps in step with a busier one
  model::PromptCache
      shared_keys_;  // of the newest cut group, until its last piece has gone forward
  std::map<const PackedInput*, model::Tape> tapes_;
  std::vector<const schema::Group*> groups_;
  std::deque<std::vector<SampleSums>> totals_;  // by group
  std::map<const schema::Sample*, Member> members_;
  LossStats sums_;
  TokenOutputs old_outputs_;
  std::shared_ptr<model::ActivationCache> memo_;
};

}  // namespace rollmesh::train
