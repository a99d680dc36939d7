#pragma once

#include <mutex>
#include <thread>

#include "base/event_queue.h"
#include "calls/weight_replica.h"

namespace rollmesh::calls {

// Generates for requests that arrive at any time, as an agent's do, and records what training needs
// of their samples. calls/token_reports.h defines the requests and the reports. It is thread-safe.
//
// The sampler's workers run no other command while the service is open. While it is closed, its
// requests wait, and the weights may change. Unfinished samples then resume under the new weights.
class GenerationService {
 public:
  struct Event {
    int64_t request = 0;
    std::string kind;  // "report", or "done" or "refused", which end the request
    Json value;
  };

  // `sampler` must outlive the service. Only with `trains` are sampling masks recorded, and
  // activations kept for the trainer.
  GenerationService(const WeightReplica& sampler, std::vector<int64_t> banned, bool trains)
      : sampler_(sampler), banned_(std::move(banned)), trains_(trains) {}

  // One thread at a time may call these two. Each does nothing if that is already the state. The
  // service must be closed before the worker pool is.
  void open();
  void close();

  // Returns the request's id. Its key `replica` names the sampler's replica that runs it.
  int64_t submit(Json request);
  // Stops a request's generation, and keeps the samples that it has.
  void cancel(int64_t request);
  // Ends and forgets a request, and returns the first `lengths[i]` tokens of each sample i. Every
  // request must be ended in this way.
  std::vector<schema::Sample> take_samples(int64_t request, const std::vector<int64_t>& lengths);

  [[nodiscard]] EventQueue<Event>& events() { return events_; }

 private:
  struct Request {
    Json body;
    Json reports = Json::array();
    std::vector<schema::Sample> samples;
    bool is_running = true;
  };

  // The caller of these three must hold `mutex_`.
  void send(const Request& request, Json message) const;
  void start(int64_t id, const Request& request) const;
  void record(const Json& updates);

  const WeightReplica& sampler_;
  std::vector<int64_t> banned_;
  bool trains_;
  EventQueue<Event> events_;
  std::mutex mutex_;  // guards the next four
  std::map<int64_t, Request> requests_;
  int64_t next_id_ = 0;
  std::optional<control::Future> command_;  // set while the service is open
  int64_t version_ = 0;                     // of the weights that `command_` samples with
  std::jthread receiver_;
};

control::CommandHandlers generation_service_handlers(WorkerState& state);

}  // namespace rollmesh::calls
