#pragma once

#include <deque>
#include <map>

#include "calls/model_trainer.h"
#include "dataflow/task.h"

namespace rollmesh::calls {

// The dataflow task that trains, for every algorithm. It consumes the `group` items of a step, runs
// the step's updates, and emits a `record`.
//
// Groups are sent to the replicas as early as possible but in batch order, so the result does not
// depend on timing. No weight changes until the whole batch has arrived, since other calls may
// still be reading the weights. After the first update, the step completes even if the run is
// cancelled.
class TrainTask final : public dataflow::Task {
 public:
  // Each step is split into at most `updates` disjoint mini-batches, with an optimiser step for
  // each. Every trainer trains on all of them. The metrics of all trainers but the first are
  // prefixed with their model's name.
  TrainTask(std::vector<ModelTrainer> trainers, int64_t updates)
      : trainers_(std::move(trainers)), updates_(updates) {}

  void fire(dataflow::Ports& ports) override;

  // `first_trainer` and `score_batch` are for upstream tasks. Call them only between the end of one
  // step and the arrival of the next step's first group.
  [[nodiscard]] const ModelTrainer& first_trainer() const { return trainers_.front(); }
  // Runs the first trainer's `score` on every sample of the batch that counts in the loss.
  void score_batch(std::deque<schema::Group>& batch);

 private:
  struct Step {
    schema::StepRecord record;
    std::vector<bool> arrived;  // by the group's index in the batch
    int64_t added = 0;          // how many of the leading groups the trainers have been sent
    // By metric, how many updates with tokens have reported it.
    std::map<std::string, int64_t> reports;
  };

  // Sends the trainers each group before index `end` that they do not have yet.
  void add_groups(int64_t end);
  // Runs update `index` of the step's `count`, and merges its metrics into the record.
  void update(int64_t index, int64_t count, const CancelCheck& check);
  [[nodiscard]] double take_seconds();

  std::vector<ModelTrainer> trainers_;
  int64_t updates_;
  Step step_;
};

}  // namespace rollmesh::calls
