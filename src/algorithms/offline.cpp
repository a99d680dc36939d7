#include "algorithms/offline.h"

#include "algorithms/node_tasks.h"

namespace rollmesh::algorithms {

void run_offline(calls::DistributedModel& model, const LossConfig& loss,
                 calls::UpdateSchedule updates, const RunCallbacks& callbacks,
                 const OnStep& on_step) {
  std::vector<calls::ModelTrainer> trainers;
  trainers.emplace_back(model, model::Distribution(), describe(loss), make_loss);
  RunResources resources = {.train_task =
                                std::make_unique<calls::TrainTask>(std::move(trainers), updates)};
  resources.on_step = [&](schema::StepRecord record) {
    record.metrics.erase("logprob_gap");  // there is no sampler to compare with
    on_step(std::move(record));
  };
  run_graph({.kind = schema::GraphKind::offline}, {}, std::move(resources), callbacks,
            model.group().pool());
}

}  // namespace rollmesh::algorithms
