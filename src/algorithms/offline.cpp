#include "algorithms/offline.h"

#include "algorithms/graph_builder.h"
#include "calls/train_task.h"

namespace rollmesh::algorithms {

void run_offline(calls::DistributedModel& model, const LossConfig& objective, int64_t updates,
                 const RunCallbacks& front, const OnStep& observe) {
  namespace items = schema::items;
  constexpr int64_t groups_in_flight = 64;
  GraphBuilder chain(front, groups_in_flight);
  chain.append("deal", "",
               dataflow::make_task([dealt = int64_t{0}](dataflow::Ports& ports) mutable {
                 auto& [step, groups] = ports.peek<schema::Batch>(items::batch);
                 schema::Group group = std::move(groups.at(dealt));
                 group.step = step;
                 group.index = dealt;
                 group.batch_size = std::ssize(groups);
                 dealt = (dealt + 1) % group.batch_size;
                 ports.emit(items::group, std::move(group));
                 if (dealt > 0) return;
                 ports.drop(items::batch);
                 ports.drop(items::train_permit);
               }));
  std::vector<calls::ModelTrainer> trainers;
  trainers.emplace_back(model, model::Distribution(), describe(objective), make_loss);
  chain.append("train", model.name(),
               std::make_unique<calls::TrainTask>(std::move(trainers), updates));
  chain.append_record([&](schema::StepRecord record, dataflow::Ports& ports) {
    record.metrics.erase("logprob_gap");
    observe(std::move(record));
    ports.emit(items::train_permit, {});
  });
  chain.connect({"record", "deal", items::train_permit, 1, 1});
  chain.run(model.group().pool());
}

}  // namespace rollmesh::algorithms
