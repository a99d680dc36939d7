#pragma once

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/integers.h"
#include "base/stopwatch.h"

namespace rollmesh {

struct Span {
  std::string name;
  int64_t lane = 0;
  double start = 0;  // in seconds since the trace began
  double end = 0;
};

// What ran when. Any thread may add to it.
class Trace {
 public:
  [[nodiscard]] double now() const { return watch_.seconds(); }

  void add(Span span) {
    const std::scoped_lock lock(mutex_);
    spans_.push_back(std::move(span));
  }

  // A span that ends now.
  void add(std::string name, int64_t lane, double start) {
    add({std::move(name), lane, start, now()});
  }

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
