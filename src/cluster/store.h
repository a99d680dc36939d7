#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <vector>

#include "base/error.h"
#include "base/integers.h"
#include "base/json.h"
#include "base/stopwatch.h"

namespace rollmesh::cluster {

using StorePointer = c10::intrusive_ptr<c10d::Store>;

// Thrown by a wait in a generation that a newer one has replaced.
class SupersededError : public InputError {
 public:
  using InputError::InputError;
};

// Thrown for a value that was written without the job's token.
class BadSignatureError : public InputError {
 public:
  using InputError::InputError;
};

// How long to wait, and what to call meanwhile.
struct WaitOptions {
  Seconds timeout;
  CancelCheck check = [] {};
};

// Calls `is_done` until it holds or the time is up, and returns which. The pauses grow with the
// time spent, so many waiting processes stay cheap. TCPStore's own waits cannot be interrupted.
bool poll_until(const std::function<bool()>& is_done, const WaitOptions& patience);

// "worker 3" or "workers 1, 4 and 7".
std::string name_workers(const std::vector<int64_t>& ranks);

// The keys of one generation of a job. Every value is signed with the job's secret, and checked.
// Waits throw WorkerError when their time is up.
class Store {
 public:
  Store(StorePointer shared, int64_t generation, std::string secret);

  // A generation begins each time that a controller starts on the same store. The first is 1.
  static int64_t newest_generation(c10d::Store& shared);
  static int64_t begin_generation(c10d::Store& shared);

  [[nodiscard]] int64_t generation() const { return generation_; }
  // Proves to a holder of the secret that its maker has it too.
  [[nodiscard]] std::string sign(const std::string& text) const;
  // Keys under `prefix`, for c10d's own use. They are not signed.
  [[nodiscard]] StorePointer branch(const std::string& prefix) const;

  void set(const std::string& key, const Json& value) const;
  [[nodiscard]] Json get(const std::string& key, const WaitOptions& patience) const;
  // Returns the counter's new value.
  int64_t add(const std::string& key, int64_t amount) const;  // NOLINT(*-nodiscard)
  // The first caller makes the value, and all get it.
  [[nodiscard]] Json once(const std::string& key, const std::function<Json()>& make,
                          const WaitOptions& patience) const;

  // A named meeting of `ranks`, to which each brings a value. A name serves once.
  void arrive(const std::string& name, int64_t rank, const Json& value = {}) const;
  // The same, unless another has arrived under that rank. Returns the value that stands.
  [[nodiscard]] Json arrive_first(const std::string& name, int64_t rank, const Json& value) const;
  // The error at the time-out lists those who are missing.
  void await(const std::string& name, const std::vector<int64_t>& ranks,
             const WaitOptions& patience) const;
  // In the order of `ranks`, once they have all arrived.
  [[nodiscard]] std::vector<Json> values(const std::string& name,
                                         const std::vector<int64_t>& ranks) const;

  // Returns false when the time is up. Throws Superseded.
  bool wait(const std::function<bool()>& is_done, const WaitOptions& patience) const;

 private:
  [[nodiscard]] std::vector<std::uint8_t> seal(const std::string& key, const Json& value) const;
  [[nodiscard]] Json unseal(const std::string& key, const std::vector<std::uint8_t>& bytes) const;

  StorePointer shared_;
  int64_t generation_;
  std::string secret_;
  std::string prefix_;
};

}  // namespace rollmesh::cluster
