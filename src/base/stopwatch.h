#pragma once

#include <chrono>

namespace rollmesh {

using Seconds = std::chrono::duration<double>;

// Measures the time since its construction, on a monotonic clock.
class Stopwatch {
 public:
  [[nodiscard]] Seconds elapsed() const { return Clock::now() - start_; }
  [[nodiscard]] double seconds() const { return elapsed().count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace rollmesh
