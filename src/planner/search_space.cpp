#include "planner/search_space.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/error.h"

namespace rollmesh::planner {
namespace {

// The search divides a cluster into about this many parts at most, and gives each call a range of
// consecutive parts.
constexpr int64_t max_parts = 8;
constexpr int max_micro_batch_divisor = 8;
// The search tries cp only if it leaves each worker this many tokens of the longest sequence.
// Shorter sequences are better spread over replicas.
constexpr int64_t min_cp_tokens = 8192;

std::vector<int64_t> list_ranks(int64_t first, int64_t end) {
  std::vector<int64_t> ranks(end - first);
  std::iota(ranks.begin(), ranks.end(), first);
  return ranks;
}

// Returns the ranks at which the cluster's parts begin and end. These boundaries fall between
// nodes, and also inside nodes if the cluster has few. There is always a boundary between two
// `NodeGroup`s.
std::vector<int64_t> list_boundaries(const Cluster& cluster) {
  std::set<int64_t> boundaries = {0};
  const int64_t workers = count_workers(cluster);
  int64_t first = 0;
  for (const auto& [device, count, size] : cluster) {
    const int64_t parts = std::max<int64_t>(1, max_parts * count * size / workers);
    int64_t unit = size;
    while (unit % 2 == 0 && count * size / unit * 2 <= parts) unit /= 2;
    if (count * size <= parts) unit = 1;
    for (int64_t part = 0; part < parts; ++part)
      boundaries.insert(first + split_evenly(count * size, parts, part, unit).end());
    first += count * size;
  }
  return {boundaries.begin(), boundaries.end()};
}

// Lowers the free memory and each rate of `least` to that of `other`, where that is lower. The cost
// constants are those of the device with fewer FLOPS.
void take_minimum(DeviceSpec& least, const DeviceSpec& other) {
  if (other.flops < least.flops)
    std::tie(least.training, least.generation) = std::tie(other.training, other.generation);
  least.free_bytes = std::min(least.free_bytes, other.free_bytes);
  for (const auto figure :
       {&DeviceSpec::flops, &DeviceSpec::bandwidth, &DeviceSpec::link, &DeviceSpec::network,
        &DeviceSpec::host_link, &DeviceSpec::message_link, &DeviceSpec::message_network,
        &DeviceSpec::host_bytes, &DeviceSpec::int8_speedup, &DeviceSpec::int4_speedup,
        &DeviceSpec::sum_link}) {
    least.*figure = std::min(least.*figure, other.*figure);
  }
}

// Returns the values of a boolean option that the search tries.
std::vector<bool> list_flags(std::optional<bool> pinned, bool is_searched) {
  if (pinned) return {*pinned};
  return is_searched ? std::vector{false, true} : std::vector{false};
}

std::vector<int> list_shardings(const ModelCall& call) {
  const PinnedSettings& pins = call.pins;
  const bool is_native = call.model.is_native();
  if (!is_native && (pins.shard_gradients.value_or(false) || pins.shard_weights.value_or(false))) {
    throw InputError(concat("placement.", call.name,
                            " has shard_gradients or shard_weights, but transformers runs its "
                            "model, whole on each worker. Remove them."));
  }
  std::vector<int> shardings;
  const int most = call.kind == CallKind::train && is_native ? 3 : 1;
  for (int sharding = 1; sharding <= most; ++sharding) {
    if (pins.shard_gradients.value_or(sharding >= 2) == (sharding >= 2) &&
        pins.shard_weights.value_or(sharding == 3) == (sharding == 3))
      shardings.push_back(sharding);
  }
  if (shardings.empty()) {
    throw InputError(concat("placement.", call.name,
                            ".shard_weights is true, but shard_gradients is false, and the first "
                            "needs the second. Remove shard_gradients."));
  }
  return shardings;
}

bool may_offload(const Problem& problem, const ModelCall& call) {
  if (call.off_step_share > 0) return !call.weight_source.empty();
  if (call.name.starts_with("reward")) return false;  // a reward may be needed at any time
  const bool takes_turns = problem.generates() && problem.calls.size() > 1;
  return takes_turns &&
         (problem.workload.algorithm.max_staleness == 0 || call.kind == CallKind::score);
}

// Returns the values of `recompute` and `offload_activations` that the search tries together.
std::vector<std::pair<bool, bool>> list_recomputations(const ModelCall& call, bool uses_host) {
  const PinnedSettings& pins = call.pins;
  const std::string key = concat("placement.", call.name, ".offload_activations is true, but ");
  if (pins.offload_activations.value_or(false)) {
    if (!call.model.is_native()) throw InputError(key + "transformers runs its model. Remove it.");
    if (!pins.recompute.value_or(true))
      throw InputError(key +
                       "recompute is false, and the first needs the second. Remove recompute.");
    return {{true, true}};
  }
  std::vector<std::pair<bool, bool>> listed;
  for (const bool recompute : list_flags(pins.recompute, call.kind == CallKind::train))
    listed.emplace_back(recompute, false);
  if (uses_host && listed.back().first && !pins.offload_activations && call.model.is_native())
    listed.emplace_back(true, true);
  return listed;
}

// Returns the sizes of ep that the search tries, which are few so that the search stays quick: 1,
// the largest that stays within a node, the largest of all, and up to two in between.
std::set<int64_t> list_eps(int64_t dp, int64_t replicas_per_node, int64_t max_ep) {
  std::set<int64_t> eps;
  for (const int64_t limit : {int64_t{1}, replicas_per_node, int64_t{8}, int64_t{32}, dp}) {
    int64_t ep = std::clamp<int64_t>(limit, 1, std::min(dp, max_ep));
    while (dp % ep != 0) --ep;
    eps.insert(ep);
  }
  return eps;
}

// Returns the shapes that keep a tp group within one node and leave no worker idle. `most` has the
// largest pp, cp, tp and ep that the call's model allows.
std::vector<schema::MeshShape> list_shapes(const schema::MeshShape& most, const WorkerSet& mesh) {
  std::vector<schema::MeshShape> shapes;
  for (int64_t tp = 1; tp <= std::min(mesh.per_node, most.tp); ++tp) {
    if (mesh.size() % tp != 0 || mesh.per_node % tp != 0) continue;
    for (int64_t pp = 1; pp <= std::min(mesh.size() / tp, most.pp); ++pp) {
      if (mesh.size() / tp % pp != 0) continue;
      const int64_t rest = mesh.size() / (tp * pp);
      for (int64_t cp = 1; cp <= std::min(rest, most.cp); ++cp) {
        if (rest % cp != 0) continue;
        for (const int64_t ep : list_eps(rest / cp, mesh.per_node / (tp * cp * pp), most.ep))
          shapes.push_back({rest / cp, pp, tp, ep, cp});
      }
    }
  }
  return shapes;
}

}  // namespace

std::vector<MemoryStrategy> list_strategies(const Problem& problem, const ModelCall& call,
                                            bool uses_host) {
  const PinnedSettings& pins = call.pins;
  const bool may_shrink_passes =
      !pins.micro_batch_tokens && call.classifier_params == 0 && call.kind != CallKind::score;
  uses_host =
      uses_host && call.kind == CallKind::train && problem.cluster.front().device.is_dedicated;
  std::vector<MemoryStrategy> strategies;
  for (const bool offload_optimizer : list_flags(pins.offload_optimizer, uses_host)) {
    for (const int sharding : list_shardings(call)) {
      for (const bool offload : list_flags(pins.offload, may_offload(problem, call))) {
        for (const auto& [recompute, offload_activations] : list_recomputations(call, uses_host)) {
          for (int divisor = 1; divisor <= (may_shrink_passes ? max_micro_batch_divisor : 1);
               divisor *= 2) {
            strategies.push_back(
                {sharding, recompute, offload, divisor, offload_optimizer, offload_activations});
          }
        }
      }
    }
  }
  return strategies;
}

DividedModel::DividedModel(const schema::ModelSpec& spec, const schema::MeshShape& shape)
    : sharded(spec, shape.pp, shape.tp, shape.ep) {
  for (const StageGroup& stage : sharded.stages)
    inventories.emplace_back(spec, stage.shard, stage.first);
}

bool WorkerSet::has(int64_t worker) const {
  return std::ranges::any_of(
      runs, [&](const Range& run) { return worker >= run.first && worker < run.end(); });
}

int64_t WorkerSet::count_shared(const WorkerSet& other) const {
  int64_t count = 0;
  for (const Range& own : runs) {
    for (const Range& theirs : other.runs) count += intersect(own, theirs).size;
  }
  return count;
}

SearchSpace::SearchSpace(const Problem& problem, bool uses_host)
    : problem_(problem), uses_host_(uses_host), boundaries_(list_boundaries(problem.cluster)) {
  for (int first = 0; first < std::ssize(boundaries_); ++first) {
    for (int end = first + 1; end < std::ssize(boundaries_); ++end) {
      add_mesh(list_ranks(boundaries_[first], boundaries_[end]));
      meshes_.back().boundaries = {first, end};
    }
  }
  std::vector<schema::DeviceMesh> default_meshes;
  for (const ModelCall& call : problem.calls) {
    const auto weight_source =
        std::ranges::find(problem.calls, call.weight_source, &ModelCall::name);
    weight_sources_.push_back(
        call.weight_source.empty() ? -1 : static_cast<int>(weight_source - problem.calls.begin()));
    schema::DeviceMesh fallback =
        default_meshes.empty() ? schema::data_parallel_mesh(list_ranks(0, boundaries_.back()))
                               : default_meshes.at(std::max(0, weight_sources_.back()));
    if (call.classifier_params > 0 || !call.model.is_native()) fallback.shape = {};
    default_meshes.push_back(choose_mesh(call.classifier_params > 0 ? nullptr : &call.model,
                                         boundaries_.back(), call.name, call.pins, fallback));
    // Decoding has one token for each sequence, so there is nothing for cp to split.
    if (call.kind == CallKind::generate) default_meshes.back() = default_meshes.back().fold_cp();
    add_call(call, default_meshes.back());
  }
}

const WorkerSet& SearchSpace::add_mesh(std::vector<int64_t> workers) {
  const auto known = std::ranges::find(meshes_, workers, &WorkerSet::workers);
  if (known != meshes_.end()) return *known;
  WorkerSet& mesh = meshes_.emplace_back(WorkerSet{std::move(workers)});
  for (const int64_t worker : mesh.workers) {
    if (mesh.runs.empty() || mesh.runs.back().end() != worker) mesh.runs.push_back({worker, 0});
    ++mesh.runs.back().size;
  }
  std::optional<DeviceSpec> least;
  mesh.per_node = mesh.size();
  Range node;
  for (const auto& [device, count, size] : problem_.cluster) {
    for (int64_t index = 0; index < count; ++index) {
      node = {node.end(), size};
      int64_t here = 0;
      for (const Range& run : mesh.runs) here += intersect(run, node).size;
      if (here == 0) continue;
      mesh.per_node = std::min(mesh.per_node, here);
      if (here == mesh.size()) mesh.node = node.first;
      if (!least) least = device;
      take_minimum(*least, device);
    }
  }
  mesh.device = least.value_or(DeviceSpec());
  return mesh;
}

CallLayout SearchSpace::make_layout(const ModelCall& call, const WorkerSet& mesh,
                                    const schema::MeshShape& shape) {
  if (call.classifier_params > 0) return {&mesh};
  // A call reuses the `DividedModel` of the trainer whose weights it reads. The exception is LoRA's
  // reference, which has no adapters.
  const schema::ModelSpec& model = call.model;
  const bool has_trainers_model =
      !call.weight_source.empty() &&
      problem_.calls[weight_sources_.back()].model.lora.rank == model.lora.rank;
  const auto [dp, pp, tp, ep, cp] = shape;
  const auto entry =
      divided_
          .try_emplace({has_trainers_model ? call.weight_source : call.name, pp, tp, ep}, model,
                       shape)
          .first;
  return {&mesh, pp, tp, ep, cp, &entry->second};
}

void SearchSpace::add_call(const ModelCall& call, const schema::DeviceMesh& default_mesh) {
  const PinnedSettings& pins = call.pins;
  if (pins.reuse_tokens.value_or(0) > 0 && !problem_.cluster.front().device.is_exact) {
    throw InputError(
        concat("placement.", call.name,
               ".reuse_tokens is above 0, but training can reuse the sampler's "
               "activations only on exact kernels, and not with the `reference` "
               "kernels or on GPUs of several generations. Remove it, or set it to 0."));
  }
  std::vector<CallLayout>& layouts = layouts_.emplace_back();
  auto& by_boundaries = layouts_by_boundaries_.emplace_back();
  strategies_.push_back(list_strategies(problem_, call, uses_host_));
  default_choices_.emplace_back();
  layouts.push_back(make_layout(call, add_mesh(default_mesh.ranks), default_mesh.shape));
  if (pins.has_mesh()) return;
  schema::MeshShape most;
  if (call.classifier_params == 0 && call.model.is_native())
    most = {.pp = schema::max_pp(call.model),
            .tp = schema::max_tp(call.model),
            .ep = schema::max_ep(call.model)};
  if (call.classifier_params == 0 && call.kind != CallKind::generate &&
      schema::supports_cp(call.model))
    most.cp = std::max<int64_t>(1, problem_.workload.longest_input(call.kind) / min_cp_tokens);
  for (const WorkerSet& mesh : meshes_) {
    if (!mesh.boundaries) continue;
    const std::pair<int, int> boundaries = *mesh.boundaries;
    const int64_t first = std::ssize(layouts);
    for (const schema::MeshShape& shape : list_shapes(most, mesh))
      layouts.push_back(make_layout(call, mesh, shape));
    by_boundaries[boundaries] = {first, std::ssize(layouts) - first};
  }
}

double SearchSpace::size() const {
  double size = 1;
  for (int call = 0; call < calls(); ++call)
    size *= real(std::ssize(layouts_[call]) * std::ssize(strategies_[call]));
  return size;
}

int SearchSpace::find_layout(int call, std::pair<int, int> boundaries,
                             const CallLayout& like) const {
  const auto found = layouts_by_boundaries_[call].find(boundaries);
  if (found == layouts_by_boundaries_[call].end()) return 0;
  const auto distance = [&](int64_t index) {
    const CallLayout& layout = layouts_[call][index];
    return (2 * std::abs(std::log(real(layout.tp) / real(like.tp)))) +
           std::abs(std::log(real(layout.pp) / real(like.pp))) +
           (0.5 * std::abs(std::log(real(layout.cp) / real(like.cp)))) +
           (0.5 * std::abs(std::log(real(layout.ep) / real(like.ep))));
  };
  int64_t best = 0;
  for (int64_t index = found->second.first; index < found->second.end(); ++index) {
    if (best == 0 || distance(index) < distance(best)) best = index;
  }
  return static_cast<int>(best);
}

}  // namespace rollmesh::planner
