#pragma once

#include <deque>
#include <map>

#include "calls/model_trainer.h"
#include "dataflow/task.h"

namespace rollmesh::calls {

// How a step's samples are divided among its optimiser updates.
struct UpdateSchedule {
  int64_t mini_batches = 1;  // the most disjoint parts of a batch, each of which gets an update
  int64_t iterations = 1;    // passes over all the mini-batches
  // Whether the mini-batches are cut between samples. Otherwise groups stay whole, and a batch with
  // too few of them has fewer mini-batches.
  bool splits_groups = false;
};

// The dataflow task that trains, for every algorithm. It consumes the `group` items of a step, runs
// the step's updates, and emits a `record`.
//
// Groups are sent to the replicas as early as possible but in batch order, so the result does not
// depend on timing. No weight changes until the whole batch has arrived, since other calls may
// still be reading the weights. After the first update, the step completes even if the run is
// cancelled.
class TrainTask final : public dataflow::Task {
 public:
  // Every trainer makes all updates. The metrics of all trainers but the first are prefixed with
  // their model's name.
  TrainTask(std::vector<ModelTrainer> trainers, UpdateSchedule updates)
      : trainers_(std::move(trainers)), updates_(updates) {}

  void fire(dataflow::Ports& ports) override;

  // `first_trainer` and `score_batch` are for upstream tasks. Call them only between the end of one
  // step and the arrival of the next step's first group.
  [[nodiscard]] const ModelTrainer& first_trainer() const { return trainers_.front(); }
  // Runs the first trainer's `score` on every sample of the batch that counts in the loss.
  void score_batch(std::deque<schema::Group>& batch);

 private:
  using MiniBatch = std::vector<schema::Group*>;

  struct Step {
    schema::StepRecord record;
    std::vector<bool> arrived;  // by the group's index in the batch
    // How many of the leading groups the trainers were sent before the whole batch had arrived.
    int64_t added_early = 0;
    // With `splits_groups`, the copies of groups that the mini-batches point to.
    std::deque<schema::Group> parts;
    // By metric, how many updates with tokens have reported it.
    std::map<std::string, int64_t> reports;
  };

  void add(schema::Group& group, bool is_last_use);
  [[nodiscard]] std::vector<MiniBatch> make_mini_batches();
  void run_updates(const std::vector<MiniBatch>& mini_batches, const CancelCheck& check);
  // Merges the metrics of update `index` of the step's `count` into the record.
  void record_update(const std::vector<schema::Metrics>& results, int64_t index, int64_t count);
  [[nodiscard]] double take_seconds();

  std::vector<ModelTrainer> trainers_;
  UpdateSchedule updates_;
  Step step_;
};

}  // namespace rollmesh::calls
