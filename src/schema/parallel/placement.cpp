#include "schema/parallel/placement.h"

#include <algorithm>

namespace rollmesh::schema {

bool can_share_weights(const Placement& reader, const Placement& holder) {
  // A model's shards hold their process groups, so each of the reader's replicas must be one of the
  // holder's, with its workers in the same order.
  const auto has_same_groups = [&](int64_t worker) {
    return holder.mesh.has(worker) && std::ranges::all_of(mesh_axes, [&](const MeshAxis& each) {
             return each.axis == Axis::dp ||
                    reader.mesh.group(worker, each.axis) == holder.mesh.group(worker, each.axis);
           });
  };
  return !holder.options.shard_weights && std::ranges::all_of(reader.mesh.ranks, has_same_groups);
}

}  // namespace rollmesh::schema
