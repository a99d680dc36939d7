#pragma once

#include "calls/worker_state.h"

// A group as a command's argument. What a worker holds of it goes straight from there, and the
// controller sends only what later calls have said of it.
namespace rollmesh::calls {

// The command must keep `group.whole` among its inputs.
Json send_group(schema::Group group);
schema::Group receive_group(WorkerState& host, const Json& sent);

}  // namespace rollmesh::calls
