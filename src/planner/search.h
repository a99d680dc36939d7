#pragma once

#include "planner/simulator.h"

namespace rollmesh::planner {

// A candidate plan's choices, with its predicted memory load and step time.
struct ScoredCandidate {
  Choices choices;
  double load = 0;  // the largest fraction of its usable memory that any worker needs
  // The time of a step, including its share of the calls that run between steps, times the
  // penalties that steer the search.
  double seconds = 0;

  [[nodiscard]] bool fits() const { return load <= 1; }
  // If both candidates fit, the faster one wins. Otherwise the one with the lower load does.
  [[nodiscard]] bool beats(const ScoredCandidate& other) const;
};

// Looks for the fastest candidate plan that fits in memory.
class Search {
 public:
  explicit Search(const SearchSpace& space);

  [[nodiscard]] const LengthDistribution& lengths() const { return lengths_; }
  [[nodiscard]] const Simulator& simulator() const { return simulator_; }
  [[nodiscard]] ScoredCandidate score(Choices choices) const;

  // Returns the best candidate in which every call that is not pinned runs on all workers with the
  // same pp, tp and ep. If `tp` is above 0, only that tp is tried.
  [[nodiscard]] ScoredCandidate uniform(int64_t tp = 0) const;
  // Scores every candidate of the space.
  [[nodiscard]] ScoredCandidate exhaustive() const;
  // Runs several chains of simulated annealing in parallel. The result depends on the seed, and not
  // on the number of cores.
  [[nodiscard]] ScoredCandidate anneal(int64_t seed) const;
  // Searches a small space exhaustively, and a large one by annealing.
  [[nodiscard]] ScoredCandidate best(int64_t seed) const;

 private:
  // Coordinate descent: changes one call's memory strategy at a time, and with `changes_layouts`
  // its layout too, until no change helps.
  [[nodiscard]] ScoredCandidate descend(ScoredCandidate scored, bool changes_layouts) const;
  [[nodiscard]] std::vector<ScoredCandidate> list_starts() const;
  [[nodiscard]] ScoredCandidate run_chain(ScoredCandidate start, int64_t seed, int64_t chain) const;

  const SearchSpace& space_;
  LengthDistribution lengths_;
  Simulator simulator_;
};

}  // namespace rollmesh::planner
