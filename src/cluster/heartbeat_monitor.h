#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "cluster/membership.h"

namespace rollmesh::cluster {

// Detects members that have been silent for longer than the job's timeout. The controller monitors
// every worker and each worker monitors only the controller, so heartbeat traffic is linear in the
// number of workers.
//
// Silence is counted in calls of `tick` and not in wall time. A process that was itself suspended
// therefore does not report its peers as lost when it resumes.
class HeartbeatMonitor {
 public:
  explicit HeartbeatMonitor(const Membership& membership)
      : interval_(std::min(Seconds(1), membership.timeout() / 8)),
        timeout_ticks_(std::llround(membership.timeout() / interval_)) {
    const bool is_controller = membership.rank() == controller_rank;
    for (const int64_t rank : is_controller ? membership.workers() : std::vector{controller_rank}) {
      silent_ticks_[rank] = 0;
    }
  }

  [[nodiscard]] Seconds interval() const { return interval_; }

  // Starts monitoring `rank`. The controller needs this for replacement workers, which join late.
  void watch(int64_t rank) { silent_ticks_[rank] = 0; }

  // Records that a message or a heartbeat has arrived from `rank`.
  void mark_alive(int64_t rank) {
    if (const auto found = silent_ticks_.find(rank); found != silent_ticks_.end())
      found->second = 0;
  }

  struct TickResult {
    std::vector<int64_t> alive;  // the ranks to send a heartbeat to
    std::vector<int64_t> lost;   // the ranks that just timed out, each reported only once
  };

  // Counts one more interval of silence for every monitored rank. Call it once per `interval`.
  TickResult tick() {
    TickResult result;
    for (auto& [rank, silent] : silent_ticks_) {
      (++silent < timeout_ticks_ ? result.alive : result.lost).push_back(rank);
    }
    for (const int64_t rank : result.lost) silent_ticks_.erase(rank);
    return result;
  }

 private:
  Seconds interval_;
  int64_t timeout_ticks_;
  std::map<int64_t, int64_t> silent_ticks_;  // by rank
};

}  // namespace rollmesh::cluster
