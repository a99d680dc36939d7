#pragma once

#include <memory>
#include <vector>

#include "flow/task.h"
#include "train/accumulator.h"
#include "train/optimizer.h"

namespace rollmesh::train {

struct Training {
  int64_t updates = 1;  // per step, on disjoint parts of its groups
  model::Distribution distribution;
};

// The training loop of every algorithm. It takes each `group` of a step, and sends its `record`.
//
// Gradients are added as groups arrive, but in the batch's order, so timing never changes a bit.
// No weight changes until the whole batch is in, since other calls may still be reading them.
// Once one has changed, the step is completed even if the run is cancelled.
class TrainCall final : public flow::Task {
 public:
  TrainCall(const model::Decoder& decoder, Optimizer& optimizer, const spec::Layout& layout,
            const Training& training, std::unique_ptr<const Loss> loss);

  void fire(flow::Ports& ports) override;

 private:
  struct Step {
    spec::Record record;
    std::vector<bool> arrived;
    int64_t added = 0;  // groups, from the first
    double train_seconds = 0;
  };

  void add_groups(int64_t end, const Accumulator::Check& check);
  void run_updates(int64_t updates, const Accumulator::Check& check);

  Training training_;
  std::unique_ptr<const Loss> loss_;
  Accumulator accumulator_;
  Optimizer& optimizer_;
  Step step_;
};

}  // namespace rollmesh::train
