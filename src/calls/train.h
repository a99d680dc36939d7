#pragma once

#include <memory>
#include <vector>

#include "calls/hosted_model.h"
#include "flow/task.h"
#include "spec/balancer.h"
#include "train/loss.h"

namespace rollmesh::calls {

// The training loop of every algorithm. It takes each `group` of a step, and sends its `record`.
//
// Groups go to the replicas as they arrive, but in the batch's order, so timing never changes a
// bit. No weight changes until the whole batch is in, since other calls may still be reading them.
// Once one has changed, the step is completed even if the run is cancelled.
class Train final : public flow::Task {
 public:
  // `updates` per step, on disjoint parts of its groups.
  Train(HostedModel& model, int64_t updates, const model::Distribution& distribution,
        std::unique_ptr<const train::Loss> loss);

  void fire(flow::Ports& ports) override;

 private:
  struct Step {
    spec::Record record;
    std::vector<bool> arrived;
    int64_t added = 0;                  // groups, from the first
    std::map<int64_t, double> seconds;  // by worker
  };

  void add_groups(int64_t end);
  std::vector<control::Answer> await(control::Future future, const Check& check);
  void update(int64_t index, int64_t count, const Check& check);

  HostedModel& model_;
  int64_t updates_;
  std::unique_ptr<const train::Loss> loss_;
  Step step_;
  // Of the current update:
  spec::Balancer balancer_;
  std::vector<control::Future> additions_;
};

using MakeLoss = std::function<std::unique_ptr<train::Loss>(const Json& description)>;

control::Calls train_calls(Host& host, MakeLoss make_loss);

}  // namespace rollmesh::calls
