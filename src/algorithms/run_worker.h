#pragma once

#include "calls/worker_state.h"

namespace rollmesh::algorithms {

// Serves the controller's commands on this worker until the job ends. It handles the commands that
// the algorithms send, and any others that `extra_handlers` adds.
void run_worker(
    control::Worker& worker, calls::WorkerHooks hooks,
    const std::function<control::CommandHandlers(calls::WorkerState&)>& extra_handlers = {});

}  // namespace rollmesh::algorithms
