#pragma once

#include <sys/eventfd.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <vector>

#include "base/file_descriptor.h"
#include "base/integers.h"

namespace rollmesh {

// A thread-safe queue that an event loop can poll.
template <class Event>
class EventQueue {
 public:
  void push(std::vector<Event> events) {
    const std::scoped_lock lock(mutex_);
    if (events_.empty() && !events.empty()) eventfd_write(event_fd_.get(), 1);
    std::ranges::move(events, std::back_inserter(events_));
  }

  // Removes and returns the oldest events, at most `limit` of them.
  std::vector<Event> take(int64_t limit) {
    const std::scoped_lock lock(mutex_);
    const auto end = events_.begin() + std::min(limit, std::ssize(events_));
    std::vector<Event> taken(std::move_iterator(events_.begin()), std::move_iterator(end));
    events_.erase(events_.begin(), end);
    eventfd_t signals = 0;
    if (events_.empty() && !taken.empty()) eventfd_read(event_fd_.get(), &signals);
    return taken;
  }

  // A file descriptor that is readable while `take` has events to return.
  [[nodiscard]] int descriptor() const { return event_fd_.get(); }

 private:
  std::mutex mutex_;
  std::deque<Event> events_;
  FileDescriptor event_fd_{eventfd(0, EFD_CLOEXEC)};
};

}  // namespace rollmesh
