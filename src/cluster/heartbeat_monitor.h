#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "cluster/membership.h"

namespace rollmesh::cluster {

// Decides who has been silent for too long. The controller watches every worker and each worker
// watches the controller, so the job's cost grows linearly.
//
// Silence is counted in this process's own beats. So it blames nobody for time in which it was
// itself suspended.
class HeartbeatMonitor {
 public:
  explicit HeartbeatMonitor(const Membership& membership)
      : interval_(std::min(Seconds(1), membership.timeout() / 8)),
        allowed_beats_(std::llround(membership.timeout() / interval_)) {
    const bool is_controller = membership.rank() == controller_rank;
    for (const int64_t rank : is_controller ? membership.workers() : std::vector{controller_rank}) {
      silent_beats_[rank] = 0;
    }
  }

  [[nodiscard]] Seconds interval() const { return interval_; }

  // For the controller, of a worker that has joined late.
  void watch(int64_t rank) { silent_beats_[rank] = 0; }

  void hear(int64_t rank) {
    if (const auto found = silent_beats_.find(rank); found != silent_beats_.end())
      found->second = 0;
  }

  struct Beat {
    std::vector<int64_t> alive;  // who is to be sent a heartbeat
    std::vector<int64_t> lost;   // each is reported once
  };

  // To be called once per interval.
  Beat beat() {
    Beat result;
    for (auto& [rank, silent] : silent_beats_) {
      (++silent < allowed_beats_ ? result.alive : result.lost).push_back(rank);
    }
    for (const int64_t rank : result.lost) silent_beats_.erase(rank);
    return result;
  }

 private:
  Seconds interval_;
  int64_t allowed_beats_;
  std::map<int64_t, int64_t> silent_beats_;
};

}  // namespace rollmesh::cluster
