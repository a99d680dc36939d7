#pragma once

#include "calls/worker_state.h"
#include "train/loss_head.h"

// Passes a group as a command's argument. If a worker holds the group's rollout (`on_worker`), the
// receiver fetches the rollout straight from that worker. The controller then sends only the fields
// that later calls added, such as rewards and advantages.
namespace rollmesh::calls {

// Encodes a group on the controller. The command must have `group.list_results()` among its inputs,
// so that they are not freed before they are fetched.
Json encode_group(schema::Group group);
// Rebuilds the group on the worker that receives the command, and fetches its rollout if needed.
schema::Group decode_group(WorkerState& state, const Json& encoded);

// Fetches the teacher states of a decoded group for `head`, if that needs them.
void fetch_teacher_states(WorkerState& state, const schema::Group& group, train::LossHead& head);

}  // namespace rollmesh::calls
