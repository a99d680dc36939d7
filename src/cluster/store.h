#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <vector>

#include "base/error.h"
#include "base/integers.h"
#include "base/json.h"
#include "base/stopwatch.h"

namespace rollmesh::cluster {

using StorePointer = c10::intrusive_ptr<c10d::Store>;

// Thrown by a wait on the store when the job has restarted as a newer generation.
class SupersededError : public InputError {
 public:
  using InputError::InputError;
};

// Thrown on reading a value from the store that was not signed with the job's token.
class BadSignatureError : public InputError {
 public:
  using InputError::InputError;
};

// The timeout of a wait, and the cancellation check to call during it.
struct WaitOptions {
  Seconds timeout;
  CancelCheck check = [] {};
};

// Polls `is_done` until it returns true, or returns false at the timeout. The interval grows with
// the time waited, from 1 ms to 100 ms, to limit the load of many waiting processes. Polling is
// needed because TCPStore's own waits cannot be cancelled.
bool poll_until(const std::function<bool()>& is_done, const WaitOptions& options);

// Formats ranks for a message, as in "worker 3" or "workers 1, 4 and 7".
std::string format_workers(const std::vector<int64_t>& ranks);

// The key-value store of one generation of a job. A new generation begins each time that a
// controller starts on the same c10d store, and it sees no keys of earlier generations.
//
// Values, but not counters, are signed with the job's secret and verified when read. A wait for a
// key or a barrier throws WorkerError at its timeout, and SupersededError once a newer generation
// has begun.
class Store {
 public:
  Store(StorePointer c10d_store, int64_t generation, std::string secret);

  // Returns the number of the newest generation, or 0 if no controller has started yet.
  static int64_t newest_generation(c10d::Store& c10d_store);
  // Supersedes the newest generation, and returns the new one's number. The first is 1.
  static int64_t begin_generation(c10d::Store& c10d_store);

  [[nodiscard]] int64_t generation() const { return generation_; }
  // Signs `text` with this generation's secret, which proves membership to other members.
  [[nodiscard]] std::string sign(const std::string& text) const;
  // Returns a c10d store of the keys under `prefix`, for Gloo or NCCL. Its values are not signed.
  [[nodiscard]] StorePointer prefix_store(const std::string& prefix) const;

  void set(const std::string& key, const Json& value) const;
  // Waits until `key` is set, and returns its value.
  [[nodiscard]] Json get(const std::string& key, const WaitOptions& options) const;
  // Atomically adds to a counter that starts at 0, and returns the new value.
  int64_t add(const std::string& key, int64_t amount) const;  // NOLINT(*-nodiscard)
  // Runs `make` only in the first process to call this with `key`. Every caller gets that value.
  [[nodiscard]] Json compute_once(const std::string& key, const std::function<Json()>& make,
                                  const WaitOptions& options) const;

  // Registers `rank` at the barrier `name`, with a value that other members can read. This does not
  // wait. Each name can be used for only one barrier.
  void arrive(const std::string& name, int64_t rank, const Json& value = {}) const;
  // Registers `rank` at the barrier `name`, unless another process has already arrived as `rank`.
  // Returns the value of whichever process was first.
  [[nodiscard]] Json arrive_if_first(const std::string& name, int64_t rank,
                                     const Json& value) const;
  // Waits until all of `ranks` have arrived at the barrier `name`. The error at a timeout lists the
  // ranks that are missing.
  void await_arrivals(const std::string& name, const std::vector<int64_t>& ranks,
                      const WaitOptions& options) const;
  // Returns the values with which `ranks` arrived, in that order. They must all have arrived.
  [[nodiscard]] std::vector<Json> values(const std::string& name,
                                         const std::vector<int64_t>& ranks) const;

  // Polls `is_done` until it returns true, or returns false at the timeout. Throws SupersededError
  // once a newer generation has begun.
  bool wait(const std::function<bool()>& is_done, const WaitOptions& options) const;

 private:
  // A stored value is a signature of the key and the JSON text, followed by that text.
  [[nodiscard]] std::vector<std::uint8_t> encode_signed(const std::string& key,
                                                        const Json& value) const;
  [[nodiscard]] Json decode_signed(const std::string& key,
                                   const std::vector<std::uint8_t>& bytes) const;

  StorePointer c10d_store_;
  int64_t generation_;
  std::string secret_;
  std::string prefix_;
};

}  // namespace rollmesh::cluster
