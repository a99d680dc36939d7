#pragma once

#include <deque>
#include <optional>

#include "plan/cost.h"
#include "plan/memory.h"

// All the ways in which each call of a problem may be placed.
namespace rollmesh::plan {

struct Mesh {
  std::vector<int64_t> workers;
  std::vector<Range> runs;  // the same, as runs of consecutive ranks
  Device device;            // the least of its devices, in each respect
  int64_t per_node = 1;     // the fewest that it has on a node
  int64_t node = -1;        // the first rank of the node that has it all, if one does
  std::optional<std::pair<int, int>> cuts;  // that it lies between, unless the user has named it

  [[nodiscard]] int64_t size() const { return std::ssize(workers); }
  [[nodiscard]] bool has(int64_t worker) const;
  [[nodiscard]] int64_t count_shared(const Mesh& other) const;
};

// A model, cut for a pp and a tp.
struct Split {
  std::vector<Stages> stages;
  std::vector<Inventory> inventories;  // one for each of those
};

// Where a call runs.
struct Frame {
  const Mesh* mesh = nullptr;
  int64_t pp = 1;
  int64_t tp = 1;
  const Split* split = nullptr;  // null for a foreign model
};

// And how.
struct Manner {
  int sharding = 1;  // ZeRO's stage
  bool recompute = false;
  bool offload = false;
  int narrowing = 1;  // divides the widest pass that is worth having
};

// Indices of a call's frame and manner. The first manner is the plainest.
struct Choice {
  int frame = 0;
  int manner = 0;

  bool operator==(const Choice&) const = default;
};

using Choices = std::vector<Choice>;  // one per call

class Space {
 public:
  // Throws InputError for pins that cannot be.
  explicit Space(const Problem& problem);
  Space(const Space&) = delete;
  Space& operator=(const Space&) = delete;

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] int calls() const { return static_cast<int>(frames_.size()); }
  [[nodiscard]] const std::vector<Frame>& frames(int call) const { return frames_[call]; }
  [[nodiscard]] const std::vector<Manner>& manners(int call) const { return manners_[call]; }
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
  [[nodiscard]] int find_frame(int call, std::pair<int, int> cuts, int64_t pp, int64_t tp) const;

 private:
  const Mesh& add_mesh(std::vector<int64_t> workers);
  void add_call(const Call& call, const spec::Placement& plain);
  [[nodiscard]] Frame make_frame(const Call& call, const Mesh& mesh, int64_t pp, int64_t tp);

  const Problem& problem_;
  std::vector<int64_t> cuts_;
  std::deque<Mesh> meshes_;
  std::map<std::tuple<std::string, int64_t, int64_t>, Split> splits_;
  std::vector<std::vector<Frame>> frames_;
  std::vector<std::map<std::pair<int, int>, Range>> frames_by_cuts_;
  std::vector<std::vector<Manner>> manners_;
  std::vector<int> holders_;
  Choices plain_;
};

}  // namespace rollmesh::plan
