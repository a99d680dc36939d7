#include "planner/simulator.h"

#include <algorithm>
#include <queue>

namespace rollmesh::planner {
namespace {

constexpr int none = -1;
constexpr int parts = DecodeTime::parts;
// A longer period changes little but how often the copy is refreshed.
constexpr int64_t longest_period = 4;

// Tasks, and what each waits for.
class Schedule {
 public:
  struct Task {
    TimelineEvent event;
    double seconds = 0;
    int partner = none;   // another call whose workers it takes
    bool trails = false;  // it counts from the start of what it waits for, not from the end
    int waits = 0;
  };

  // With `none` as its call, it takes no workers.
  int add(Task task, std::initializer_list<int> after) {
    tasks_.push_back(task);
    const int index = static_cast<int>(tasks_.size()) - 1;
    for (const int earlier : after) order(earlier, index);
    return index;
  }

  void order(int earlier, int later) {
    if (earlier == none) return;
    edges_.emplace_back(earlier, later);
    ++tasks_[later].waits;
  }

  // `meshes` has, for each call, those whose workers overlap its own.
  void run(const std::vector<std::vector<int>>& meshes) {
    std::ranges::sort(edges_);
    std::vector<double> free(meshes.size());
    std::priority_queue<std::pair<double, int>, std::vector<std::pair<double, int>>, std::greater<>>
        ready;
    for (int index = 0; index < std::ssize(tasks_); ++index) {
      if (tasks_[index].waits == 0) ready.emplace(0, index);
    }
    while (!ready.empty()) {
      const int index = ready.top().second;
      ready.pop();
      const TimelineEvent& done = occupy(tasks_[index], meshes, free);
      for (const auto& [from, to] :
           std::ranges::equal_range(edges_, index, {}, &std::pair<int, int>::first)) {
        Task& next = tasks_[to];
        next.event.start = std::max(next.event.start, next.trails ? done.start : done.end);
        if (--next.waits == 0) ready.emplace(next.event.start, to);
      }
    }
  }

  [[nodiscard]] const std::vector<Task>& tasks() const { return tasks_; }

 private:
  static const TimelineEvent& occupy(Task& task, const std::vector<std::vector<int>>& meshes,
                                     std::vector<double>& free) {
    TimelineEvent& event = task.event;
    const std::array calls = {event.call, task.partner};
    for (const int call : calls) {
      if (call == none) continue;
      for (const int other : meshes[call]) event.start = std::max(event.start, free[other]);
    }
    event.end = event.start + task.seconds;
    for (const int call : calls) {
      if (call != none) free[call] = event.end;
    }
    return event;
  }

  std::vector<Task> tasks_;
  std::vector<std::pair<int, int>> edges_;
};

class Simulation {
 public:
  Simulation(const CandidatePlan& draft, const std::vector<CallDurations>& durations)
      : calls_(draft.calls()),
        durations_(durations),
        workload_(draft.workload()),
        period_(static_cast<int>(std::min(workload_.max_staleness, longest_period))) {
    for (int call = 0; call < std::ssize(calls_); ++call) {
      const ModelCall& own = *calls_[call].call;
      if (own.aside > 0) continue;
      if (own.kind == CallKind::generate) {
        generator_ = call;
      } else {
        (own.kind == CallKind::train ? trainers_ : scorers_).push_back(call);
      }
    }
  }

  Timeline run() {
    // On-policy, every step is like the first. Where generation runs ahead, all calls wait for
    // each refresh of its copy, and between two refreshes each does one period's work. A step is
    // timed there, since the first steps train less than they generate, and the last ones more.
    const int steps = (2 * period_) + 1;
    std::vector<int> refreshes;
    int sampled = none;
    int refreshed = none;
    int leave = none;
    int recorded = none;
    for (step_ = 1; step_ <= steps; ++step_) {
      // Ahead, the copy is refreshed between the batch after a period's last step and the next.
      const bool is_due = period_ > 0 && step_ > 1 && (step_ - 1) % period_ == 0;
      sampled = add_generation(period_ > 0 ? mark({sampled, refreshed}) : add_preparation());
      if (is_due) {
        leave = refreshed = move(generator_, Activity::reshard, {sampled, recorded});
        refreshes.push_back(refreshed);
      }
      leave = recorded = add_training(add_scoring(leave));
    }
    schedule_.run(list_overlaps());

    const auto end = [&](int task) { return schedule_.tasks()[task].event.end; };
    Timeline timeline = {period_ > 0 ? (end(refreshes.at(1)) - end(refreshes.at(0))) / period_
                                     : end(recorded)};
    for (const Schedule::Task& task : schedule_.tasks()) {
      if (task.event.call != none) timeline.events.push_back(task.event);
    }
    return timeline;
  }

 private:
  int mark(std::initializer_list<int> after) { return schedule_.add({{none}}, after); }

  int add(int call, Activity activity, double seconds, std::initializer_list<int> after) {
    if (seconds == 0) return mark(after);
    return schedule_.add({{call, activity, step_},
                          seconds,
                          activity == Activity::reshard ? calls_[call].holder : none},
                         after);
  }

  int move(int call, Activity activity, std::initializer_list<int> after) {
    if (call == none) return mark(after);
    return add(call, activity,
               activity == Activity::reshard ? durations_[call].reshard : durations_[call].offload,
               after);
  }

  int add_preparation() {
    int last = none;
    for (const int call : trainers_) last = move(call, Activity::offload, {last});
    return move(generator_, Activity::reshard, {last});
  }

  int add_generation(int after) {
    groups_.fill(after);
    if (generator_ == none) return after;
    const DecodeTime& generation = durations_[generator_].generation;
    const int task = add(generator_, Activity::work, generation.seconds, {after});
    for (int part = 0; part < parts; ++part) {
      groups_.at(part) = schedule_.add(
          {.event = {none}, .seconds = generation.ready.at(part), .trails = true}, {task});
    }
    return task;
  }

  // Returns what every part must wait for besides itself.
  int add_scoring(int leave) {
    const int first = mark({groups_.front(), leave});
    int prepared = first;
    for (const int call : trainers_) {
      if (calls_[call].call->model.scalar_head)
        prepared = move(call, Activity::restore, {prepared});
    }
    std::array<int, parts> scored = {};
    for (int part = 0; part < parts; ++part) scored.at(part) = mark({groups_.at(part), prepared});
    bool waits = !workload_.streams;
    for (const int call : scorers_) {
      const int loaded =
          move(call, calls_[call].holder < 0 ? Activity::restore : Activity::reshard, {prepared});
      for (int part = 0; part < parts; ++part) {
        schedule_.order(
            add(call, Activity::work, durations_[call].work() / parts, {groups_.at(part), loaded}),
            scored.at(part));
      }
      waits |= calls_[call].options.offload;
    }
    groups_ = scored;
    if (!waits) return first;
    const int all = mark({});
    for (const int part : scored) schedule_.order(part, all);
    return all;
  }

  int add_training(int after) {
    const int record = mark({groups_.back(), after});
    for (const int call : trainers_) {
      const PlacedCall& placed = calls_[call];
      const CallDurations& own = durations_[call];
      int last = placed.call->model.scalar_head
                     ? after
                     : move(call, Activity::restore, {after, groups_.front()});
      // Only the first update can begin early, and only where replicas need not keep in step.
      const bool streams = placed.shape.pp == 1 && !placed.options.shard_gradients;
      const int early =
          streams ? parts / static_cast<int>(std::min<int64_t>(workload_.updates, parts + 1)) : 0;
      for (int part = 0; part < parts; ++part) {
        last = add(call, Activity::work, (own.passes + own.fetch) / parts,
                   {last, groups_.at(part < early ? part : parts - 1)});
      }
      schedule_.order(add(call, Activity::update, own.finish, {last}), record);
    }
    return record;
  }

  [[nodiscard]] std::vector<std::vector<int>> list_overlaps() const {
    std::vector<std::vector<int>> overlaps(calls_.size());
    for (std::size_t call = 0; call < calls_.size(); ++call) {
      for (int other = 0; other < std::ssize(calls_); ++other) {
        if (calls_[call].mesh().count_shared(calls_[other].mesh()) > 0)
          overlaps[call].push_back(other);
      }
    }
    return overlaps;
  }

  const std::vector<PlacedCall>& calls_;
  const std::vector<CallDurations>& durations_;
  const Workload& workload_;
  int period_;
  int generator_ = none;
  std::vector<int> scorers_;
  std::vector<int> trainers_;
  Schedule schedule_;
  int step_ = 0;
  std::array<int, parts> groups_ = {};  // the task after which each part of the step's is at hand
};

}  // namespace

Timeline simulate(const CandidatePlan& draft, const std::vector<CallDurations>& durations) {
  return Simulation(draft, durations).run();
}

}  // namespace rollmesh::planner
