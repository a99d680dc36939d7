#pragma once

#include <deque>
#include <optional>

#include "planner/cost_model.h"
#include "planner/memory_model.h"

namespace rollmesh::planner {

// A set of workers that a call may run on.
struct WorkerSet {
  std::vector<int64_t> workers;
  std::vector<Range> runs;  // `workers`, as ranges of consecutive ranks
  DeviceSpec device;        // the lowest memory and rates among the workers' devices
  int64_t per_node = 1;     // the fewest workers that the set has on any of its nodes
  int64_t node = -1;        // the first rank of the set's only node, or -1 if it has several
  // The indices in `SearchSpace::boundaries` at which the set begins and ends. Empty for a pinned
  // set that is not the range between two boundaries.
  std::optional<std::pair<int, int>> boundaries;

  [[nodiscard]] int64_t size() const { return std::ssize(workers); }
  [[nodiscard]] bool has(int64_t worker) const;
  [[nodiscard]] int64_t count_shared(const WorkerSet& other) const;
};

// A model divided for one pp, tp and ep, in the forms that the cost model and the memory model
// read.
struct DividedModel {
  DividedModel(const schema::ModelSpec& spec, const schema::MeshShape& shape);

  ShardedModel sharded;
  std::vector<ShardInventory> inventories;  // one for each of `sharded.stages`
};

// The workers that a call runs on, and its parallelism. dp follows from the number of workers.
struct CallLayout {
  const WorkerSet* worker_set = nullptr;
  int64_t pp = 1;
  int64_t tp = 1;
  int64_t ep = 1;
  int64_t cp = 1;
  const DividedModel* divided = nullptr;  // null for a model that transformers runs

  [[nodiscard]] schema::MeshShape shape() const {
    return {worker_set->size() / (pp * cp * tp), pp, tp, ep, cp};
  }
};

// The ways in which a call trades time for memory.
struct MemoryStrategy {
  int sharding = 1;  // the ZeRO stage, from 1 to 3
  bool recompute = false;
  bool offload = false;
  int micro_batch_divisor = 1;  // divides the largest useful number of tokens per pass
  bool offload_optimizer = false;
  bool offload_activations = false;
};

// Lists a call's strategies, from the one that needs the most device memory to the one that needs
// the least. `SearchSpace` explains `uses_host`.
std::vector<MemoryStrategy> list_strategies(const Problem& problem, const ModelCall& call,
                                            bool uses_host);

// Indices into a call's `SearchSpace::layouts` and `SearchSpace::strategies`. Index 0 is the
// default of each.
struct Choice {
  int layout = 0;
  int strategy = 0;

  bool operator==(const Choice&) const = default;
};

using Choices = std::vector<Choice>;  // one per call

// All layouts and memory strategies that each call of a problem may have.
class SearchSpace {
 public:
  // Throws InputError for pinned settings that are invalid or that contradict each other. Few
  // jobs gain from leaving optimiser state or activations on a GPU's host, and those options triple
  // the search, so they are tried only with `uses_host`.
  explicit SearchSpace(const Problem& problem, bool uses_host = false);
  SearchSpace(const SearchSpace&) = delete;
  SearchSpace& operator=(const SearchSpace&) = delete;

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] int calls() const { return static_cast<int>(layouts_.size()); }
  [[nodiscard]] const std::vector<CallLayout>& layouts(int call) const { return layouts_[call]; }
  [[nodiscard]] const std::vector<MemoryStrategy>& strategies(int call) const {
    return strategies_[call];
  }
  // Returns the index of the training call whose weights `call` reads, or -1.
  [[nodiscard]] int weight_source(int call) const { return weight_sources_[call]; }
  // The boundaries: the ranks at which a call's set of workers may begin or end, in ascending
  // order.
  [[nodiscard]] const std::vector<int64_t>& boundaries() const { return boundaries_; }
  // The number of candidate plans.
  [[nodiscard]] double size() const;

  // The default plan. Unless pinned, the first call is data-parallel over all workers. Each other
  // call is placed like the training call whose weights it reads, or else like the first call.
  [[nodiscard]] const Choices& default_choices() const { return default_choices_; }
  // Among the call's layouts on the workers between the two boundaries `boundaries`, returns the
  // index of the one whose pp, cp, tp and ep are nearest to those of `like`. Returns 0 if the
  // call's mesh is pinned.
  [[nodiscard]] int find_layout(int call, std::pair<int, int> boundaries,
                                const CallLayout& like) const;

 private:
  const WorkerSet& add_mesh(std::vector<int64_t> workers);
  void add_call(const ModelCall& call, const schema::DeviceMesh& default_mesh);
  [[nodiscard]] CallLayout make_layout(const ModelCall& call, const WorkerSet& mesh,
                                       const schema::MeshShape& shape);

  const Problem& problem_;
  bool uses_host_;
  std::vector<int64_t> boundaries_;
  std::deque<WorkerSet> meshes_;
  std::map<std::tuple<std::string, int64_t, int64_t, int64_t>, DividedModel> divided_;
  std::vector<std::vector<CallLayout>> layouts_;
  // For each call, maps a pair of boundaries to a range of indices in `layouts_`.
  std::vector<std::map<std::pair<int, int>, Range>> layouts_by_boundaries_;
  std::vector<std::vector<MemoryStrategy>> strategies_;
  std::vector<int> weight_sources_;
  Choices default_choices_;
};

}  // namespace rollmesh::planner
