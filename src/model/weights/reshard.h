#pragma once

#include "model/weights/weights.h"
#include "schema/parallel/reshard_plan.h"

namespace rollmesh::model {

// Carries out the routes that begin or end at this worker, from its tensors `from` and into its
// tensors `to`. Those of `from` may still be read until the receivers have returned too.
void reshard(const std::vector<schema::ReshardRoute>& routes, const std::vector<Tensor>& from,
             const std::vector<Tensor>& to, comm::PeerChannel& exchange);

}  // namespace rollmesh::model
