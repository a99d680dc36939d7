#pragma once

#include <deque>

#include "calls/model_trainer.h"
#include "dataflow/task.h"

namespace rollmesh::calls {

// The training loop of every algorithm. It takes each `group` of a step, and sends its `record`.
//
// Groups go to the replicas as they arrive, but in the batch's order, so timing never changes a
// bit. No weight changes until the whole batch is in, since other calls may still be reading them.
// Once one has changed, the step is completed even if the run is cancelled.
class TrainTask final : public dataflow::Task {
 public:
  // `updates` per step, on disjoint parts of its groups. Every trainer gets them all, and the
  // metrics of those after the first begin with their model's name.
  TrainTask(std::vector<ModelTrainer> trainers, int64_t updates)
      : trainers_(std::move(trainers)), updates_(updates) {}

  void fire(dataflow::Ports& ports) override;

  // Both are for the calls before it, between the end of one step and the next step's first group.
  [[nodiscard]] const ModelTrainer& first_trainer() const { return trainers_.front(); }
  // Has the first trainer score every sample of a step's batch that has a reward.
  void score_batch(std::deque<schema::Group>& batch);

 private:
  struct Step {
    schema::StepRecord record;
    std::vector<bool> arrived;
    int64_t added = 0;  // groups, from the first
  };

  void add_groups(int64_t end);
  void update(int64_t index, int64_t count, const CancelCheck& check);
  [[nodiscard]] double take_seconds();

  std::vector<ModelTrainer> trainers_;
  int64_t updates_;
  Step step_;
};

}  // namespace rollmesh::calls
