#pragma once

#include "algorithms/losses.h"
#include "algorithms/run_callbacks.h"
#include "calls/distributed_model.h"

namespace rollmesh::algorithms {

// SFT, DPO and reward models: rows -> deal -> train -> record, until the front has no more batches.
// Their groups hold the samples. `observe` is called as by `run_online`.
void run_offline(calls::DistributedModel& model, const LossConfig& objective, int64_t updates,
                 const RunCallbacks& front, const OnStep& observe);

}  // namespace rollmesh::algorithms
