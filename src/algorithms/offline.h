#pragma once

#include "algorithms/losses.h"
#include "algorithms/run_callbacks.h"
#include "calls/train_task.h"

namespace rollmesh::algorithms {

// Runs SFT, DPO or reward-model training until `callbacks.next_batch` has no more batches. The
// batches' groups must already hold their samples. `on_step` is called after each step, with the
// guarantees that `run_online` documents.
void run_offline(calls::DistributedModel& model, const LossConfig& loss,
                 calls::UpdateSchedule updates, const RunCallbacks& callbacks,
                 const OnStep& on_step);

}  // namespace rollmesh::algorithms
