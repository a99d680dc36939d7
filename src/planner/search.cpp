#include "planner/search.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <future>
#include <set>
#include <thread>

#include "base/random.h"

namespace rollmesh::planner {
namespace {

constexpr double max_exhaustive_candidates = 30'000;
constexpr int64_t chains = 8;
constexpr int64_t moves_per_call = 1500;  // in each chain
// The annealing temperatures. A chain accepts a move that slows the step by the fraction
// `temperature` with a probability of about 1/e.
constexpr double start_temperature = 0.15;
constexpr double end_temperature = 0.002;
// A tiny penalty that breaks ties in favour of the simpler memory strategy.
constexpr double strategy_penalty = 1e-9;
// The penalty factor for leaving the default tp under `Problem::prefers_default_tp`. It is squared
// if a call's tp differs from that of its weight source.
constexpr double tp_penalty = 1000;

double find_tp_penalty(const SearchSpace& space, const CandidatePlan& candidate) {
  double penalty = 1;
  for (int call = 0; space.problem().prefers_default_tp && call < space.calls(); ++call) {
    const PlacedCall& placed = candidate.calls()[call];
    if (placed.weight_source >= 0 &&
        placed.shape.tp != candidate.calls()[placed.weight_source].shape.tp)
      return tp_penalty * tp_penalty;
    if (placed.shape.tp != space.layouts(call)[space.default_choices()[call].layout].tp)
      penalty = tp_penalty;
  }
  return penalty;
}

// What annealing minimises. Candidates that do not fit have a finite penalty, so that a chain can
// pass through them.
double energy(const ScoredCandidate& scored) {
  return std::log(scored.seconds) + (scored.fits() ? 0 : 0.2 + (4 * std::log(scored.load)));
}

void keep_better(ScoredCandidate& best, ScoredCandidate other) {
  if (best.choices.empty() || other.beats(best)) best = std::move(other);
}

template <class Work>
std::vector<ScoredCandidate> parallel_map(int64_t count, const Work& work) {
  std::vector<ScoredCandidate> results(count);
  std::atomic<int64_t> next = 0;
  std::vector<std::future<void>> threads;
  for (int64_t thread = 0;
       thread < std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, count); ++thread) {
    threads.push_back(std::async(std::launch::async, [&] {
      for (int64_t index = next++; index < count; index = next++) results[index] = work(index);
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  return results;
}

ScoredCandidate pick_best(std::vector<ScoredCandidate> results) {
  ScoredCandidate best;
  for (ScoredCandidate& scored : results) keep_better(best, std::move(scored));
  return best;
}

// Proposes random changes to a candidate's choices. Calls that share their workers often gain only
// if they move together, so some proposals change several calls.
class Proposer {
 public:
  Proposer(const SearchSpace& space, int64_t seed, int64_t chain)
      : space_(space), seed_(seed), chain_(chain) {}

  double random_fraction() { return uniform({seed_, chain_, counter_++}); }

  void propose(Choices& choices) {
    const int call = random_index(space_.calls());
    const CallLayout& own = layout_of(choices, call);
    const CallLayout& any = space_.layouts(call)[random_index(std::ssize(space_.layouts(call)))];
    const CallLayout& other = layout_of(choices, random_index(space_.calls()));
    switch (random_index(8)) {
      case 0:
        place(choices, call, *any.worker_set, any);
        break;
      case 1:
        place(choices, call, *own.worker_set, any);
        break;
      case 2:
        place(choices, call, *any.worker_set, own);
        break;
      case 3:
        place(choices, call, *other.worker_set, other);
        break;
      case 4:
        move_colocated(choices, own, random_fraction() < 0.5 ? *own.worker_set : *any.worker_set,
                       any);
        break;
      case 5:
        shift_boundary(choices, random_index(std::ssize(space_.boundaries())),
                       random_index(std::ssize(space_.boundaries())));
        break;
      default:
        choices[call].strategy = random_index(std::ssize(space_.strategies(call)));
    }
  }

 private:
  int random_index(int64_t end) { return static_cast<int>(random_fraction() * real(end)); }

  [[nodiscard]] const CallLayout& layout_of(const Choices& choices, int call) const {
    return space_.layouts(call)[choices[call].layout];
  }

  // Places a call on `mesh`, with the pp, cp, tp and ep that are nearest to those of `like`.
  void place(Choices& choices, int call, const WorkerSet& mesh, const CallLayout& like) const {
    if (mesh.boundaries) choices[call].layout = space_.find_layout(call, *mesh.boundaries, like);
  }

  // Places every call that has the same workers as `own` on `mesh`.
  void move_colocated(Choices& choices, const CallLayout& own, const WorkerSet& mesh,
                      const CallLayout& like) const {
    for (int call = 0; call < space_.calls(); ++call) {
      if (layout_of(choices, call).worker_set == own.worker_set) place(choices, call, mesh, like);
    }
  }

  // Makes every call whose workers begin or end at boundary `from` begin or end at boundary `to`.
  // Both are indices into `SearchSpace::boundaries`.
  void shift_boundary(Choices& choices, int from, int to) const {
    for (int call = 0; call < space_.calls(); ++call) {
      const CallLayout& own = layout_of(choices, call);
      if (!own.worker_set->boundaries) continue;
      auto [first, end] = *own.worker_set->boundaries;
      first = first == from ? to : first;
      end = end == from ? to : end;
      if (first < end) choices[call].layout = space_.find_layout(call, {first, end}, own);
    }
  }

  const SearchSpace& space_;
  int64_t seed_;
  int64_t chain_;
  int64_t counter_ = 0;
};

}  // namespace

bool ScoredCandidate::beats(const ScoredCandidate& other) const {
  return fits() && other.fits() ? seconds < other.seconds : load < other.load;
}

Search::Search(const SearchSpace& space)
    : space_(space),
      lengths_(space.problem().workload.mean_completion_tokens,
               real(space.problem().workload.completion_tokens),
               space.problem().workload.completion_stddev),
      simulator_(space.problem()) {}

ScoredCandidate Search::score(Choices choices) const {
  const CandidatePlan candidate(space_, choices);
  const std::vector<CallDurations> durations =
      predict_durations(space_.problem(), candidate, lengths_, ReshardTiming::estimated);
  double seconds = simulator_.run(candidate, durations).step_seconds;
  double penalty = find_tp_penalty(space_, candidate);
  for (int call = 0; call < space_.calls(); ++call) {
    seconds += space_.problem().calls[call].off_step_share * durations[call].compute_seconds();
    penalty += strategy_penalty * choices[call].strategy;
  }
  return {std::move(choices), candidate.memory_load(), seconds * penalty};
}

ScoredCandidate Search::descend(ScoredCandidate scored, bool changes_layouts) const {
  for (Choices before; before != scored.choices;) {
    before = scored.choices;
    for (int call = 0; call < space_.calls(); ++call) {
      const auto try_each = [&](int Choice::* part, int64_t count) {
        Choices trial = scored.choices;
        for (int index = 0; index < count; ++index) {
          trial[call].*part = index;
          keep_better(scored, score(trial));
        }
      };
      try_each(&Choice::strategy, std::ssize(space_.strategies(call)));
      if (changes_layouts) try_each(&Choice::layout, std::ssize(space_.layouts(call)));
    }
  }
  return scored;
}

ScoredCandidate Search::uniform(int64_t tp) const {
  const std::pair<int, int> all = {0, static_cast<int>(space_.boundaries().size()) - 1};
  std::set<std::array<int64_t, 4>> layouts;
  for (int call = 0; call < space_.calls(); ++call) {
    for (const CallLayout& layout : space_.layouts(call)) {
      if (layout.worker_set->boundaries == all && (tp == 0 || layout.tp == tp))
        layouts.insert({layout.pp, layout.tp, layout.ep, layout.cp});
    }
  }
  if (layouts.empty()) return descend(score(space_.default_choices()), false);
  const std::vector<std::array<int64_t, 4>> listed(layouts.begin(), layouts.end());
  return pick_best(parallel_map(std::ssize(listed), [&](int64_t index) {
    const CallLayout like = {.pp = listed[index][0],
                             .tp = listed[index][1],
                             .ep = listed[index][2],
                             .cp = listed[index][3]};
    Choices plain;
    Choices frugal;
    for (int call = 0; call < space_.calls(); ++call) {
      const int layout = space_.find_layout(call, all, like);
      plain.push_back({layout, 0});
      frugal.push_back({layout, static_cast<int>(space_.strategies(call).size()) - 1});
    }
    // If several calls exceed the memory, changing only one does not lower the load and the descent
    // stalls. So it is tried again from the strategies that save the most memory.
    const ScoredCandidate first = descend(score(plain), false);
    return first.fits() ? first : pick_best({first, descend(score(frugal), false)});
  }));
}

ScoredCandidate Search::exhaustive() const {
  return pick_best(parallel_map(std::ssize(space_.layouts(0)), [&](int64_t first) {
    Choices choices(space_.calls());
    choices[0].layout = static_cast<int>(first);
    // Steps to the next combination of choices, like an odometer. The first call's layout is fixed.
    const auto advance = [&] {
      for (int call = 0; call < space_.calls(); ++call) {
        if (++choices[call].strategy < std::ssize(space_.strategies(call))) return true;
        choices[call].strategy = 0;
        if (call == 0) continue;
        if (++choices[call].layout < std::ssize(space_.layouts(call))) return true;
        choices[call].layout = 0;
      }
      return false;
    };
    ScoredCandidate best = score(choices);
    while (advance()) keep_better(best, score(choices));
    return best;
  }));
}

// Returns the starting points of the annealing chains. The first is the result of `uniform`. Each
// of the others splits the workers at one boundary, with generation on one side and all other calls
// on the other.
std::vector<ScoredCandidate> Search::list_starts() const {
  std::vector<ScoredCandidate> starts = {uniform()};
  const int last = static_cast<int>(space_.boundaries().size()) - 1;
  for (int cut = 1; cut < last; ++cut) {
    Choices choices = starts.front().choices;
    for (int call = 0; call < space_.calls(); ++call) {
      const CallLayout& own = space_.layouts(call)[choices[call].layout];
      const bool generates = space_.problem().calls[call].kind == CallKind::generate;
      choices[call].layout =
          space_.find_layout(call, generates ? std::pair(0, cut) : std::pair(cut, last), own);
    }
    starts.push_back(score(choices));
  }
  std::ranges::sort(starts.begin() + 1, starts.end(), {}, energy);
  return starts;
}

ScoredCandidate Search::run_chain(ScoredCandidate start, int64_t seed, int64_t chain) const {
  Proposer proposer(space_, seed, chain);
  ScoredCandidate best = start;
  ScoredCandidate current = std::move(start);
  const int64_t moves = moves_per_call * space_.calls();
  for (int64_t move = 0; move < moves; ++move) {
    Choices choices = current.choices;
    proposer.propose(choices);
    while (proposer.random_fraction() < 0.4) proposer.propose(choices);
    if (choices == current.choices) continue;
    ScoredCandidate trial = score(std::move(choices));
    keep_better(best, trial);
    const double temperature =
        start_temperature * std::pow(end_temperature / start_temperature, real(move) / real(moves));
    if (proposer.random_fraction() < std::exp((energy(current) - energy(trial)) / temperature))
      current = std::move(trial);
  }
  return descend(std::move(best), false);
}

ScoredCandidate Search::anneal(int64_t seed) const {
  const std::vector<ScoredCandidate> starts = list_starts();
  const auto run = [&](int64_t chain) {
    // Even chains start from the uniform plan, and odd ones from the other starts, best first.
    return run_chain(starts[chain % 2 == 0 ? 0 : (1 + (chain / 2)) % starts.size()], seed, chain);
  };
  return descend(pick_best(parallel_map(chains, run)), true);
}

ScoredCandidate Search::best(int64_t seed) const {
  return space_.size() <= max_exhaustive_candidates ? exhaustive() : anneal(seed);
}

}  // namespace rollmesh::planner
