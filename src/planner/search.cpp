#include "planner/search.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <set>
#include <thread>

#include "base/random.h"

namespace rollmesh::planner {
namespace {

constexpr double largest_exact_space = 30'000;
constexpr int64_t chains = 8;
constexpr int64_t moves_per_call = 1500;  // of each chain
// A move that is worse by this share is taken about every third time, at a chain's start and end.
constexpr double hottest = 0.15;
constexpr double coldest = 0.002;
// Ties go to the plainer manner.
constexpr double manner_toll = 1e-9;
// See Problem::prefers_its_tp. Leaving the holder's tp pays it twice.
constexpr double tp_toll = 1000;

double charge_for_tp(const SearchSpace& space, const CandidatePlan& draft) {
  double toll = 1;
  for (int call = 0; space.problem().prefers_its_tp && call < space.calls(); ++call) {
    const PlacedCall& placed = draft.calls()[call];
    if (placed.holder >= 0 && placed.shape.tp != draft.calls()[placed.holder].shape.tp)
      return tp_toll * tp_toll;
    if (placed.shape.tp != space.layouts(call)[space.plain()[call].layout].tp) toll = tp_toll;
  }
  return toll;
}

// Lets a chain cross drafts that do not quite fit.
double energy(const ScoredCandidate& verdict) {
  return std::log(verdict.seconds) + (verdict.fits() ? 0 : 0.2 + (4 * std::log(verdict.load)));
}

void keep_better(ScoredCandidate& best, ScoredCandidate other) {
  if (best.choices.empty() || other.beats(best)) best = std::move(other);
}

template <class Work>
std::vector<ScoredCandidate> on_all_cores(int64_t count, const Work& work) {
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

ScoredCandidate pick(std::vector<ScoredCandidate> verdicts) {
  ScoredCandidate best;
  for (ScoredCandidate& verdict : verdicts) keep_better(best, std::move(verdict));
  return best;
}

// Random changes to a draft. Calls on one mesh gain from moving together, so some moves are joint.
class Mover {
 public:
  Mover(const SearchSpace& space, int64_t seed, int64_t chain)
      : space_(space), seed_(seed), chain_(chain) {}

  double draw() { return uniform({seed_, chain_, draws_++}); }

  void move(Choices& choices) {
    const int call = below(space_.calls());
    const CallLayout& own = frame(choices, call);
    const CallLayout& any = space_.layouts(call)[below(std::ssize(space_.layouts(call)))];
    const CallLayout& theirs = frame(choices, below(space_.calls()));
    switch (below(8)) {
      case 0:
        set(choices, call, *any.mesh, any);
        break;
      case 1:
        set(choices, call, *own.mesh, any);
        break;
      case 2:
        set(choices, call, *any.mesh, own);
        break;
      case 3:
        set(choices, call, *theirs.mesh, theirs);
        break;
      case 4:
        move_mates(choices, own, draw() < 0.5 ? *own.mesh : *any.mesh, any);
        break;
      case 5:
        shift_cut(choices, below(std::ssize(space_.cuts())), below(std::ssize(space_.cuts())));
        break;
      default:
        choices[call].strategy = below(std::ssize(space_.strategies(call)));
    }
  }

 private:
  int below(int64_t end) { return static_cast<int>(draw() * real(end)); }

  [[nodiscard]] const CallLayout& frame(const Choices& choices, int call) const {
    return space_.layouts(call)[choices[call].layout];
  }

  void set(Choices& choices, int call, const WorkerSet& mesh, const CallLayout& like) const {
    if (mesh.cuts) choices[call].layout = space_.find_layout(call, *mesh.cuts, like.pp, like.tp);
  }

  void move_mates(Choices& choices, const CallLayout& own, const WorkerSet& mesh,
                  const CallLayout& like) const {
    for (int call = 0; call < space_.calls(); ++call) {
      if (frame(choices, call).mesh == own.mesh) set(choices, call, mesh, like);
    }
  }

  void shift_cut(Choices& choices, int from, int to) const {
    for (int call = 0; call < space_.calls(); ++call) {
      const CallLayout& own = frame(choices, call);
      if (!own.mesh->cuts) continue;
      auto [first, end] = *own.mesh->cuts;
      first = first == from ? to : first;
      end = end == from ? to : end;
      if (first < end)
        choices[call].layout = space_.find_layout(call, {first, end}, own.pp, own.tp);
    }
  }

  const SearchSpace& space_;
  int64_t seed_;
  int64_t chain_;
  int64_t draws_ = 0;
};

}  // namespace

bool ScoredCandidate::beats(const ScoredCandidate& other) const {
  return fits() && other.fits() ? seconds < other.seconds : load < other.load;
}

Search::Search(const SearchSpace& space)
    : space_(space),
      lengths_(space.problem().workload.mean_completion_tokens,
               real(space.problem().workload.completion_tokens)) {}

ScoredCandidate Search::judge(Choices choices) const {
  const CandidatePlan draft(space_, choices);
  const std::vector<CallDurations> durations =
      measure_calls(space_.problem(), draft, lengths_, Transfers::estimated);
  double seconds = simulate(draft, durations).step_seconds;
  double toll = charge_for_tp(space_, draft);
  for (int call = 0; call < space_.calls(); ++call) {
    seconds += space_.problem().calls[call].aside * durations[call].work();
    toll += manner_toll * choices[call].strategy;
  }
  return {std::move(choices), draft.load(), seconds * toll};
}

ScoredCandidate Search::descend(ScoredCandidate verdict, bool moves_frames) const {
  for (Choices before; before != verdict.choices;) {
    before = verdict.choices;
    for (int call = 0; call < space_.calls(); ++call) {
      const auto try_each = [&](int Choice::* part, int64_t count) {
        Choices trial = verdict.choices;
        for (int index = 0; index < count; ++index) {
          trial[call].*part = index;
          keep_better(verdict, judge(trial));
        }
      };
      try_each(&Choice::strategy, std::ssize(space_.strategies(call)));
      if (moves_frames) try_each(&Choice::layout, std::ssize(space_.layouts(call)));
    }
  }
  return verdict;
}

ScoredCandidate Search::uniform(int64_t tp) const {
  const std::pair<int, int> all = {0, static_cast<int>(space_.cuts().size()) - 1};
  std::set<std::pair<int64_t, int64_t>> layouts;
  for (int call = 0; call < space_.calls(); ++call) {
    for (const CallLayout& frame : space_.layouts(call)) {
      if (frame.mesh->cuts == all && (tp == 0 || frame.tp == tp))
        layouts.emplace(frame.pp, frame.tp);
    }
  }
  if (layouts.empty()) return descend(judge(space_.plain()), false);
  const std::vector<std::pair<int64_t, int64_t>> listed(layouts.begin(), layouts.end());
  return pick(on_all_cores(std::ssize(listed), [&](int64_t index) {
    Choices plain;
    Choices frugal;
    for (int call = 0; call < space_.calls(); ++call) {
      const int frame = space_.find_layout(call, all, listed[index].first, listed[index].second);
      plain.push_back({frame, 0});
      frugal.push_back({frame, static_cast<int>(space_.strategies(call).size()) - 1});
    }
    // Where several calls are too large, no change to one of them shows any gain.
    const ScoredCandidate first = descend(judge(plain), false);
    return first.fits() ? first : pick({first, descend(judge(frugal), false)});
  }));
}

ScoredCandidate Search::exhaust() const {
  return pick(on_all_cores(std::ssize(space_.layouts(0)), [&](int64_t first) {
    Choices choices(space_.calls());
    choices[0].layout = static_cast<int>(first);
    // Counts through all but the first call's frame.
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
    ScoredCandidate best = judge(choices);
    while (advance()) keep_better(best, judge(choices));
    return best;
  }));
}

// One layout for all, and then that with generation apart from the rest, at each cut.
std::vector<ScoredCandidate> Search::list_starts() const {
  std::vector<ScoredCandidate> starts = {uniform()};
  const int last = static_cast<int>(space_.cuts().size()) - 1;
  for (int cut = 1; cut < last; ++cut) {
    Choices choices = starts.front().choices;
    for (int call = 0; call < space_.calls(); ++call) {
      const CallLayout& own = space_.layouts(call)[choices[call].layout];
      const bool generates = space_.problem().calls[call].kind == CallKind::generate;
      choices[call].layout = space_.find_layout(
          call, generates ? std::pair(0, cut) : std::pair(cut, last), own.pp, own.tp);
    }
    starts.push_back(judge(choices));
  }
  std::ranges::sort(starts.begin() + 1, starts.end(), {}, energy);
  return starts;
}

ScoredCandidate Search::run_chain(ScoredCandidate start, int64_t seed, int64_t chain) const {
  Mover mover(space_, seed, chain);
  ScoredCandidate best = start;
  ScoredCandidate current = std::move(start);
  const int64_t moves = moves_per_call * space_.calls();
  for (int64_t move = 0; move < moves; ++move) {
    Choices choices = current.choices;
    mover.move(choices);
    while (mover.draw() < 0.4) mover.move(choices);
    if (choices == current.choices) continue;
    ScoredCandidate trial = judge(std::move(choices));
    keep_better(best, trial);
    const double temperature = hottest * std::pow(coldest / hottest, real(move) / real(moves));
    if (mover.draw() < std::exp((energy(current) - energy(trial)) / temperature))
      current = std::move(trial);
  }
  return descend(std::move(best), false);
}

ScoredCandidate Search::anneal(int64_t seed) const {
  const std::vector<ScoredCandidate> starts = list_starts();
  const auto run = [&](int64_t chain) {
    return run_chain(starts[chain % 2 == 0 ? 0 : (1 + (chain / 2)) % starts.size()], seed, chain);
  };
  return descend(pick(on_all_cores(chains, run)), true);
}

ScoredCandidate Search::best(int64_t seed) const {
  return space_.size() <= largest_exact_space ? exhaust() : anneal(seed);
}

}  // namespace rollmesh::planner
