#include "schema/parallel/placement.h"

#include <algorithm>
#include <stdexcept>

#include "base/error.h"

namespace rollmesh::schema {
namespace {

struct Steps {
  int64_t count;
  int64_t stride;
};

Steps steps_along(const CallOptions& layout, Axis axis) {
  if (axis == Axis::dp) return {layout.dp, layout.pp * layout.tp};
  return axis == Axis::pp ? Steps{layout.pp, layout.tp} : Steps{layout.tp, 1};
}

int64_t position(const Placement& placement, int64_t worker) {
  const auto& [mesh, layout, tps] = placement;
  const auto found = std::ranges::find(mesh, worker);
  if (found == mesh.end() || layout.dp * layout.pp * layout.tp != std::ssize(mesh)) {
    throw std::invalid_argument(concat("worker ", worker, " has no place in this mesh"));
  }
  return found - mesh.begin();
}

}  // namespace

bool Placement::has(int64_t worker) const { return std::ranges::find(mesh, worker) != mesh.end(); }

int64_t Placement::coordinate(int64_t worker, Axis axis) const {
  const auto [count, stride] = steps_along(options, axis);
  return position(*this, worker) / stride % count;
}

std::vector<int64_t> Placement::group(int64_t worker, Axis axis) const {
  const auto [count, stride] = steps_along(options, axis);
  const int64_t first = position(*this, worker) - (coordinate(worker, axis) * stride);
  std::vector<int64_t> workers;
  for (int64_t step = 0; step < count; ++step) workers.push_back(mesh[first + (step * stride)]);
  return workers;
}

bool can_share_weights(const Placement& reader, const Placement& holder) {
  // A replica's workers talk through its decoders, so it must be one of the holder's, in order.
  return !holder.options.shard_weights && std::ranges::all_of(reader.mesh, [&](int64_t worker) {
    return holder.has(worker) && reader.group(worker, Axis::pp) == holder.group(worker, Axis::pp) &&
           reader.group(worker, Axis::tp) == holder.group(worker, Axis::tp);
  });
}

}  // namespace rollmesh::schema
