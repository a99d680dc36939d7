#pragma once

#include "calls/worker_state.h"

namespace rollmesh::algorithms {

// Runs the calls of every algorithm on a worker, and any `more`, until its job ends.
void run_worker(control::Worker& worker, calls::WorkerHooks platform,
                const std::function<control::CommandHandlers(calls::WorkerState&)>& more = {});

}  // namespace rollmesh::algorithms
