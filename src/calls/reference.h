#pragma once

#include "calls/hosted_model.h"
#include "flow/task.h"

// Two tasks in a row give each `group` a frozen model's log-probabilities of its tokens. The first
// hands it to a replica and the second waits for it, so that all replicas work at once.
namespace rollmesh::calls {

std::unique_ptr<flow::Task> send_to_reference(const HostedModel& model,
                                              const model::Distribution& distribution);
std::unique_ptr<flow::Task> receive_from_reference();

control::Calls reference_calls(Host& host);

}  // namespace rollmesh::calls
