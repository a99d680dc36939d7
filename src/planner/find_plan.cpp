#include "planner/find_plan.h"

#include <memory>

#include "base/error.h"
#include "planner/lower_bound.h"
#include "planner/refusal.h"
#include "planner/search.h"

namespace rollmesh::planner {
namespace {

// A plan must beat the default by this factor. Smaller gains are within the cost model's error.
constexpr double min_speedup = 1.02;
// A step whose bare matmuls take less than this is mostly overhead, which the cost model knows only
// roughly. The default plan is then used without a search, if it fits.
constexpr double shortest_searched_seconds = 0.05;
// Up to this many workers, the forecast times resharding from the copies that
// `schema::plan_reshard` lists. For more workers, listing them would take longer than the search.
constexpr int64_t max_listed_workers = 64;
// Each worker of a tp group has slices of every expert, so a model with experts reaches the same
// cost at this many workers times experts.
constexpr int64_t max_listed_experts = 512;
constexpr int64_t seed = 0;

Forecast make_forecast(const SearchSpace& space, const Search& search, const Choices& choices) {
  const Problem& problem = space.problem();
  const CandidatePlan candidate(space, choices);
  const int64_t workers = count_workers(problem.cluster);
  const int64_t experts = schema::max_ep(problem.calls.front().model);
  const ReshardTiming transfers =
      workers <= max_listed_workers && workers * experts <= max_listed_experts
          ? ReshardTiming::listed
          : ReshardTiming::estimated;
  const std::vector<CallDurations> durations =
      predict_durations(problem, candidate, search.lengths(), transfers);
  Forecast forecast = {candidate.plan(), {}, search.simulator().run(candidate, durations)};
  for (const PlacedCall& placed : candidate.calls()) {
    forecast.calls.push_back({placed.call->name, durations[forecast.calls.size()].compute_seconds(),
                              placed.call->off_step_share == 0, placed.resident_bytes,
                              placed.peak_bytes, placed.cuts_sequences});
    forecast.host_bytes = std::max(forecast.host_bytes, placed.host_bytes);
  }
  return forecast;
}

ScoredCandidate choose(const SearchSpace& space, const Search& search) {
  ScoredCandidate plain = search.score(space.default_choices());
  if (plain.fits() && time_bare_matmuls(space, search.lengths()) < shortest_searched_seconds)
    return plain;
  ScoredCandidate best = search.best(seed);
  if (plain.fits() && plain.seconds < min_speedup * best.seconds) return plain;
  return best;
}

struct Outcome {
  std::unique_ptr<SearchSpace> space;
  std::unique_ptr<Search> search;
  ScoredCandidate chosen;

  [[nodiscard]] Forecast forecast() const { return make_forecast(*space, *search, chosen.choices); }
};

// Whether the search has given a call a setting that costs much time, and mainly saves memory.
bool pays_for_memory(const PlacedCall& placed) {
  const PinnedSettings& pins = placed.call->pins;
  return placed.cuts_sequences || (placed.options.recompute && !pins.recompute) ||
         (placed.call->kind == CallKind::train && placed.shape.pp > 1 && !pins.has_mesh());
}

// Searches again with the options that use a GPU's host, if the first plan is short of memory.
template <class Choose>
Outcome search_plans(const Problem& problem, const Choose& choose_in) {
  const auto run = [&](bool uses_host) {
    Outcome outcome = {std::make_unique<SearchSpace>(problem, uses_host)};
    outcome.search = std::make_unique<Search>(*outcome.space);
    outcome.chosen = choose_in(*outcome.space, *outcome.search);
    return outcome;
  };
  Outcome plain = run(false);
  const bool is_short =
      !plain.chosen.fits() ||
      std::ranges::any_of(CandidatePlan(*plain.space, plain.chosen.choices).calls(),
                          pays_for_memory);
  if (!is_short || !problem.cluster.front().device.is_dedicated) return plain;
  Outcome with_host = run(true);
  const bool is_better =
      plain.chosen.fits()
          ? with_host.chosen.fits() && min_speedup * with_host.chosen.seconds < plain.chosen.seconds
          : with_host.chosen.beats(plain.chosen);
  return is_better ? std::move(with_host) : std::move(plain);
}

}  // namespace

Forecast find_plan(const Problem& problem) {
  const Outcome outcome = search_plans(problem, choose);
  if (!outcome.chosen.fits())
    refuse(problem, CandidatePlan(*outcome.space, outcome.chosen.choices));
  Forecast forecast = outcome.forecast();
  forecast.lower_bound_seconds = lower_bound(*outcome.space, outcome.search->lengths());
  return forecast;
}

Forecast simulate_plan(const Problem& problem) {
  const SearchSpace space(problem);
  if (CandidatePlan(space, space.default_choices()).memory_load() > 1)
    throw InputError("the placement does not fit in memory. Remove it to have one chosen.");
  return make_forecast(space, Search(space), space.default_choices());
}

std::optional<double> time_one_layout(const Problem& problem, int64_t tp) {
  const Outcome outcome = search_plans(
      problem,
      [&](const SearchSpace& /*space*/, const Search& search) { return search.uniform(tp); });
  if (!outcome.chosen.fits()) return std::nullopt;
  return outcome.forecast().timeline.step_seconds;
}

}  // namespace rollmesh::planner
