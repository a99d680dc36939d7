#pragma once

#include "plan/simulator.h"

namespace rollmesh::plan {

// A draft, and what the search makes of it.
struct Verdict {
  Choices choices;
  double load = 0;
  double seconds = 0;  // a step's, with its share of the calls that are aside

  [[nodiscard]] bool fits() const { return load <= 1; }
  // Any that fits beats any that does not.
  [[nodiscard]] bool beats(const Verdict& other) const;
};

class Search {
 public:
  explicit Search(const Space& space);

  [[nodiscard]] const Lengths& lengths() const { return lengths_; }
  [[nodiscard]] Verdict judge(Choices choices) const;

  // The best in which all calls that are not pinned have all workers and one layout, with that tp
  // if it is above 0.
  [[nodiscard]] Verdict uniform(int64_t tp = 0) const;
  [[nodiscard]] Verdict exhaust() const;
  // Chains from good starts, on all cores. The result depends on the seed alone.
  [[nodiscard]] Verdict anneal(int64_t seed) const;
  // One of those two, by the space's size.
  [[nodiscard]] Verdict best(int64_t seed) const;

 private:
  // Changes a call at a time for as long as that helps.
  [[nodiscard]] Verdict descend(Verdict verdict, bool moves_frames) const;
  [[nodiscard]] std::vector<Verdict> list_starts() const;
  [[nodiscard]] Verdict run_chain(Verdict start, int64_t seed, int64_t chain) const;

  const Space& space_;
  Lengths lengths_;
};

}  // namespace rollmesh::plan
