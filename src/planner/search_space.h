#pragma once

#include <deque>
#include <optional>

#include "planner/cost_model.h"
#include "planner/memory_model.h"

// All the ways in which each call of a problem may be placed.
namespace rollmesh::planner {

struct WorkerSet {
  std::vector<int64_t> workers;
  std::vector<Range> runs;  // the same, as runs of consecutive ranks
  DeviceSpec device;        // the least of its devices, in each respect
  int64_t per_node = 1;     // the fewest that it has on a node
  int64_t node = -1;        // the first rank of the node that has it all, if one does
  std::optional<std::pair<int, int>> cuts;  // that it lies between, unless the user has named it

  [[nodiscard]] int64_t size() const { return std::ssize(workers); }
  [[nodiscard]] bool has(int64_t worker) const;
  [[nodiscard]] int64_t count_shared(const WorkerSet& other) const;
};

// What the cost and memory models need of a model that is divided for one pp and tp.
struct DividedModel {
  DividedModel(const schema::ModelSpec& spec, int64_t pp, int64_t tp);

  ShardedModel sharded;
  std::vector<ShardInventory> inventories;  // one for each of its stage groups
};

// Where a call runs.
struct CallLayout {
  const WorkerSet* mesh = nullptr;
  int64_t pp = 1;
  int64_t tp = 1;
  const DividedModel* divided = nullptr;  // null for a foreign model

  [[nodiscard]] schema::MeshShape shape() const { return {mesh->size() / (pp * tp), pp, tp}; }
};

// And how.
struct MemoryStrategy {
  int sharding = 1;  // ZeRO's stage
  bool recompute = false;
  bool offload = false;
  int narrowing = 1;  // divides the widest pass that is worth having
};

// Indices of a call's frame and manner. The first manner is the plainest.
struct Choice {
  int layout = 0;
  int strategy = 0;

  bool operator==(const Choice&) const = default;
};

using Choices = std::vector<Choice>;  // one per call

class SearchSpace {
 public:
  // Throws InputError for pins that cannot be.
  explicit SearchSpace(const Problem& problem);
  SearchSpace(const SearchSpace&) = delete;
  SearchSpace& operator=(const SearchSpace&) = delete;

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] int calls() const { return static_cast<int>(layouts_.size()); }
  [[nodiscard]] const std::vector<CallLayout>& layouts(int call) const { return layouts_[call]; }
  [[nodiscard]] const std::vector<MemoryStrategy>& strategies(int call) const {
    return strategies_[call];
  }
  // The index of the call that a call's `holder` names, or -1.
  [[nodiscard]] int holder(int call) const { return holders_[call]; }
  // The ranks at which a mesh may begin or end.
  [[nodiscard]] const std::vector<int64_t>& cuts() const { return cuts_; }
  [[nodiscard]] double size() const;

  // Unless pinned, the first call is replicated over all workers, and the others are placed as
  // their holder is, or else as the first.
  [[nodiscard]] const Choices& plain() const { return plain_; }
  // The call's frame between those cuts whose pp and tp are nearest to these. A call whose mesh is
  // pinned has only one.
  [[nodiscard]] int find_layout(int call, std::pair<int, int> cuts, int64_t pp, int64_t tp) const;

 private:
  const WorkerSet& add_mesh(std::vector<int64_t> workers);
  void add_call(const ModelCall& call, const schema::DeviceMesh& plain);
  [[nodiscard]] CallLayout make_layout(const ModelCall& call, const WorkerSet& mesh, int64_t pp,
                                       int64_t tp);

  const Problem& problem_;
  std::vector<int64_t> cuts_;
  std::deque<WorkerSet> meshes_;
  std::map<std::tuple<std::string, int64_t, int64_t>, DividedModel> divided_;
  std::vector<std::vector<CallLayout>> layouts_;
  std::vector<std::map<std::pair<int, int>, Range>> layouts_by_cuts_;
  std::vector<std::vector<MemoryStrategy>> strategies_;
  std::vector<int> holders_;
  Choices plain_;
};

}  // namespace rollmesh::planner
