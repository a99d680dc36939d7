#include "planner/find_plan.h"

#include "planner/refusal.h"
#include "planner/search.h"

namespace rollmesh::planner {
namespace {

// The cost model does not know a smaller gain from none.
constexpr double least_gain = 1.02;
// A step with less arithmetic than this is all overheads, which it knows only roughly.
constexpr double shortest_searched_seconds = 0.05;
// For more, the transfer lists would take longer to make than the search.
constexpr int64_t most_listed_workers = 64;
constexpr int64_t seed = 0;

Forecast make_forecast(const SearchSpace& space, const Search& search, const Choices& choices) {
  const Problem& problem = space.problem();
  const CandidatePlan draft(space, choices);
  const Transfers transfers = count_workers(problem.cluster) <= most_listed_workers
                                  ? Transfers::listed
                                  : Transfers::estimated;
  const std::vector<CallDurations> durations =
      measure_calls(problem, draft, search.lengths(), transfers);
  Forecast forecast = {
      draft.plan(), {}, simulate(draft, durations), lower_bound(space, search.lengths())};
  for (const PlacedCall& placed : draft.calls()) {
    forecast.calls.push_back({placed.call->name, durations[forecast.calls.size()].work(),
                              placed.call->aside == 0, placed.resident_bytes, placed.peak_bytes});
    forecast.pinned_bytes = std::max(forecast.pinned_bytes, placed.pinned_bytes);
  }
  return forecast;
}

ScoredCandidate choose(const SearchSpace& space, const Search& search) {
  ScoredCandidate plain = search.judge(space.plain());
  if (plain.fits() && lower_bound(space, search.lengths()) < shortest_searched_seconds)
    return plain;
  ScoredCandidate best = search.best(seed);
  if (plain.fits() && plain.seconds < least_gain * best.seconds) return plain;
  return best;
}

}  // namespace

Forecast find_plan(const Problem& problem) {
  const SearchSpace space(problem);
  const Search search(space);
  const ScoredCandidate verdict = choose(space, search);
  if (!verdict.fits()) refuse(problem, CandidatePlan(space, verdict.choices));
  return make_forecast(space, search, verdict.choices);
}

std::optional<double> time_one_layout(const Problem& problem, int64_t tp) {
  const SearchSpace space(problem);
  const Search search(space);
  const ScoredCandidate verdict = search.uniform(tp);
  if (!verdict.fits()) return std::nullopt;
  return make_forecast(space, search, verdict.choices).timeline.step_seconds;
}

}  // namespace rollmesh::planner
