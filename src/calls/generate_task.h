#pragma once

#include "calls/weight_replica.h"
#include "dataflow/task.h"

namespace rollmesh::calls {

// The item on a `turn` edge: one turn of a multi-turn sample. The sample is paused until `reply` is
// called with the environment's tokens.
struct PendingTurn {
  schema::Turn turn;
  std::function<void(std::vector<schema::TokenId>)> reply;
};

// Where to store the sampling masks, the token ids that could be sampled. Training needs
// them to compute the same distribution.
enum class MaskStorage {
  discard,
  on_workers,  // in the host memory of the workers that sampled, from which others fetch them
  // As `on_workers`, but a GPU keeps them in its `model::MaskStore` while that has room. Only the
  // same workers can then read them, and only until they sample with newer weights.
  on_devices,
  on_controller
};

// The dataflow task that generates rollouts. For each `batch` item, it emits one `group` per prompt
// as soon as that group is complete, and then emits `sampled`. If the masks stay on the workers or
// their devices, each batch also consumes one `weights` credit.
class GenerateTask final : public dataflow::Task {
 public:
  GenerateTask(const WeightReplica& sampler, generate::SamplingParams sampling,
               MaskStorage mask_storage);

  void fire(dataflow::Ports& ports) override;

 private:
  [[nodiscard]] control::Future start(const schema::Batch& batch) const;

  const WeightReplica& sampler_;
  generate::SamplingParams sampling_;
  MaskStorage mask_storage_;
  std::optional<control::Future> groups_;  // the responses for the current batch
  int64_t emitted_ = 0;                    // groups of the current batch
  Stopwatch since_emitted_;
};

// Checks on a worker that the command's model has the weights of its `version` argument. With
// `trains`, it also gives the generator the model's activation cache, if the plan has one.
void prepare_generator(WorkerState& state, const control::Command& command, bool trains,
                       generate::Generator& generator);

control::CommandHandlers generate_handlers(WorkerState& state);

}  // namespace rollmesh::calls
