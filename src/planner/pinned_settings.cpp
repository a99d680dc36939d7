#include "planner/pinned_settings.h"

#include <set>

#include "base/error.h"
#include "schema/parallel/shard.h"

namespace rollmesh::planner {
namespace {

void check_workers(const std::string& key, const std::vector<int64_t>& mesh, int64_t workers) {
  std::set<int64_t> seen;
  for (const int64_t worker : mesh) {
    if (worker < 0 || worker >= workers) {
      throw InputError(
          concat(key, " needs worker ", worker, ", but the run's last is worker ", workers - 1,
                 ". Raise `workers`, change that placement, or set `placement: auto`."));
    }
    if (!seen.insert(worker).second) {
      throw InputError(concat(key, ".workers names worker ", worker, " twice. Name it once."));
    }
  }
}

void check_split(const std::string& key, const schema::ModelSpec& model,
                 const schema::CallOptions& layout) {
  if (layout.tp > schema::max_tp(model)) {
    throw InputError(concat(key, ".tp is ", layout.tp, ", but this model, with ", model.heads,
                            " attention heads, splits over at most ", schema::max_tp(model),
                            " workers. Lower it, and use pp or dp for the rest."));
  }
  if (layout.pp > model.layers()) {
    throw InputError(concat(key, ".pp is ", layout.pp, ", but this model has ", model.layers(),
                            " layers. Lower it, and use tp or dp for the rest."));
  }
}

}  // namespace

schema::Placement choose_mesh(const schema::ModelSpec* model, int64_t workers,
                              const std::string& call, const PinnedSettings& pins,
                              const schema::Placement& fallback) {
  const std::string key = "placement." + call;
  const bool follows = !pins.workers && !pins.tp && !pins.pp;
  schema::Placement placement = {
      .mesh = pins.workers.value_or(fallback.mesh),
      .options = {.pp = follows ? fallback.options.pp : pins.pp.value_or(1),
                  .tp = follows ? fallback.options.tp : pins.tp.value_or(1)}};
  auto& [mesh, layout, tps] = placement;
  if (model != nullptr) {
    check_split(key, *model, layout);
  } else if (layout.pp * layout.tp > 1) {
    throw InputError(
        key + " has tp or pp, but transformers runs its model, whole on each worker. Use dp.");
  }
  check_workers(key, mesh, workers);
  const int64_t replica = layout.pp * layout.tp;
  if (std::ssize(mesh) % replica != 0) {
    throw InputError(concat(key, " has tp ", layout.tp, " and pp ", layout.pp,
                            ", so a replica takes ", replica, " workers, but the call has ",
                            mesh.size(), ". Give it a multiple of ", replica,
                            ", with `workers` or ", key, ".workers."));
  }
  layout.dp = std::ssize(mesh) / replica;
  return placement;
}

}  // namespace rollmesh::planner
