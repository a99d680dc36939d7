#pragma once

#include "calls/weight_replica.h"
#include "dataflow/task.h"

namespace rollmesh::calls {

// A `turn` item. Its sample rests until `reply` has been called with the tokens that follow it.
struct PendingTurn {
  schema::Turn turn;
  std::function<void(std::vector<schema::TokenId>)> reply;
};

// Where the ids go that top-k and top-p kept, which training needs.
enum class MaskStorage { nowhere, on_workers, here };

// Turns a `batch` into a `group` per prompt, each sent on as soon as its replica has completed it,
// and then sends `sampled`. It spends a `weights` credit on each batch that the workers keep.
class GenerateTask final : public dataflow::Task {
 public:
  GenerateTask(const WeightReplica& sampler, generate::SamplingParams sampling, MaskStorage keep);

  void fire(dataflow::Ports& ports) override;

 private:
  [[nodiscard]] control::Future start(const schema::Batch& batch) const;

  const WeightReplica& sampler_;
  generate::SamplingParams sampling_;
  MaskStorage keep_;
  std::optional<control::Future> groups_;  // of the current batch
  int64_t sent_ = 0;
  Stopwatch since_sent_;
};

control::CommandHandlers generate_handlers(WorkerState& host);

}  // namespace rollmesh::calls
