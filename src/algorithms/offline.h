#pragma once

#include "algorithms/front.h"
#include "algorithms/losses.h"
#include "calls/hosted_model.h"

namespace rollmesh::algorithms {

// SFT, DPO and reward models: rows -> deal -> train -> record, until the front has no more batches.
// Their groups hold the samples. `observe` is called as by `run_online`.
void run_offline(calls::HostedModel& model, const Objective& objective, int64_t updates,
                 const Front& front, const Observe& observe);

}  // namespace rollmesh::algorithms
