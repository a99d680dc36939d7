#include "algorithms/offline.h"

#include "algorithms/chain.h"
#include "calls/train.h"

namespace rollmesh::algorithms {

void run_offline(calls::HostedModel& model, const Objective& objective, int64_t updates,
                 const Front& front, const Observe& observe) {
  namespace items = spec::items;
  constexpr int64_t groups_in_flight = 64;
  Chain chain(front, groups_in_flight);
  chain.append("deal", "", flow::make_task([dealt = int64_t{0}](flow::Ports& ports) mutable {
                 auto& [step, groups] = ports.peek<spec::Batch>(items::batch);
                 spec::Group group = std::move(groups.at(dealt));
                 group.step = step;
                 group.index = dealt;
                 group.batch_size = std::ssize(groups);
                 dealt = (dealt + 1) % group.batch_size;
                 ports.emit(items::group, std::move(group));
                 if (dealt > 0) return;
                 ports.drop(items::batch);
                 ports.drop(items::leave);
               }));
  std::vector<calls::Trainer> trainers;
  trainers.emplace_back(model, model::Distribution(), describe(objective), make_loss);
  chain.append("train", model.name(), std::make_unique<calls::Train>(std::move(trainers), updates));
  chain.append_record([&](spec::Record record, flow::Ports& ports) {
    record.metrics.erase("logprob_gap");
    observe(std::move(record));
    ports.emit(items::leave, {});
  });
  chain.connect({"record", "deal", items::leave, 1, 1});
  chain.run(model.group().pool());
}

}  // namespace rollmesh::algorithms
