#pragma once

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/integers.h"
#include "base/stopwatch.h"

namespace rollmesh {

// A named interval of time in a trace.
struct Span {
  std::string name;
  int64_t lane = 0;  // the row of the timeline that shows the span
  double start = 0;  // in seconds since the trace began
  double end = 0;
};

// Collects the spans of a profiling timeline. It is thread-safe.
class Trace {
 public:
  // Returns the seconds since the trace began.
  [[nodiscard]] double now() const { return watch_.seconds(); }

  void add(Span span) {
    const std::scoped_lock lock(mutex_);
    spans_.push_back(std::move(span));
  }

  // Adds a span that began at `start` and ends now.
  void add(std::string name, int64_t lane, double start) {
    add({std::move(name), lane, start, now()});
  }

  // Removes and returns all the spans collected so far.
  std::vector<Span> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(spans_, {});
  }

 private:
  Stopwatch watch_;
  std::mutex mutex_;
  std::vector<Span> spans_;
};

}  // namespace rollmesh
