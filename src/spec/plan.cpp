#include "spec/plan.h"

#include <algorithm>
#include <stdexcept>

#include "base/error.h"

namespace rollmesh::spec {
namespace {

struct Steps {
  int64_t count;
  int64_t stride;
};

Steps steps_along(const Layout& layout, Axis axis) {
  if (axis == Axis::dp) return {layout.dp, layout.pp * layout.tp};
  return axis == Axis::pp ? Steps{layout.pp, layout.tp} : Steps{layout.tp, 1};
}

int64_t position(const Placement& placement, int64_t worker) {
  const auto& [mesh, layout] = placement;
  const auto found = std::ranges::find(mesh, worker);
  if (found == mesh.end() || layout.dp * layout.pp * layout.tp != std::ssize(mesh)) {
    throw std::invalid_argument(concat("worker ", worker, " has no place in this mesh"));
  }
  return found - mesh.begin();
}

}  // namespace

int64_t Placement::coordinate(int64_t worker, Axis axis) const {
  const auto [count, stride] = steps_along(layout, axis);
  return position(*this, worker) / stride % count;
}

std::vector<int64_t> Placement::line(int64_t worker, Axis axis) const {
  const auto [count, stride] = steps_along(layout, axis);
  const int64_t first = position(*this, worker) - (coordinate(worker, axis) * stride);
  std::vector<int64_t> workers;
  for (int64_t step = 0; step < count; ++step) workers.push_back(mesh[first + (step * stride)]);
  return workers;
}

}  // namespace rollmesh::spec
