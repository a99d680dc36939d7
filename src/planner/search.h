#pragma once

#include "planner/simulator.h"

namespace rollmesh::planner {

// A draft, and what the search makes of it.
struct ScoredCandidate {
  Choices choices;
  double load = 0;
  double seconds = 0;  // a step's, with its share of the calls that are aside

  [[nodiscard]] bool fits() const { return load <= 1; }
  // Any that fits beats any that does not.
  [[nodiscard]] bool beats(const ScoredCandidate& other) const;
};

class Search {
 public:
  explicit Search(const SearchSpace& space);

  [[nodiscard]] const LengthDistribution& lengths() const { return lengths_; }
  [[nodiscard]] ScoredCandidate judge(Choices choices) const;

  // The best in which all calls that are not pinned have all workers and one layout, with that tp
  // if it is above 0.
  [[nodiscard]] ScoredCandidate uniform(int64_t tp = 0) const;
  [[nodiscard]] ScoredCandidate exhaust() const;
  // Chains from good starts, on all cores. The result depends on the seed alone.
  [[nodiscard]] ScoredCandidate anneal(int64_t seed) const;
  // One of those two, by the space's size.
  [[nodiscard]] ScoredCandidate best(int64_t seed) const;

 private:
  // Changes a call at a time for as long as that helps.
  [[nodiscard]] ScoredCandidate descend(ScoredCandidate verdict, bool moves_frames) const;
  [[nodiscard]] std::vector<ScoredCandidate> list_starts() const;
  [[nodiscard]] ScoredCandidate run_chain(ScoredCandidate start, int64_t seed, int64_t chain) const;

  const SearchSpace& space_;
  LengthDistribution lengths_;
};

}  // namespace rollmesh::planner
