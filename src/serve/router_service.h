#pragma once

#include <mutex>
#include <thread>

#include "base/event_queue.h"
#include "serve/router.h"

namespace rollmesh::serve {

// A thread-safe `Router` that runs on its own thread, so that requests move between stages without
// waiting for the HTTP front end. It must be closed before its worker pool is.
class RouterService {
 public:
  RouterService(control::WorkerPool& pool, RouterConfig config);

  // Each of the next four methods calls the `Router` method of the same name, under the lock.
  std::optional<int64_t> submit(Payload input);
  void cancel(int64_t request);
  void add_replica(int64_t stage, StageProgram program);
  void mark_unavailable(int64_t stage, const std::string& reason);

  // These two read what the router last published, so they never wait for a busy router.
  [[nodiscard]] std::vector<StageStatus> status();
  [[nodiscard]] EventQueue<RouterEvent>& events() { return events_; }
  // Stops and joins the router's thread.
  void close() { thread_ = {}; }

 private:
  // Calls `action` under the lock, and publishes the router's status and its new events.
  void with_router(c10::function_ref<void()> action);

  std::mutex mutex_;
  Router router_;
  std::mutex status_mutex_;
  std::vector<StageStatus> status_;
  EventQueue<RouterEvent> events_;
  std::jthread thread_;
};

}  // namespace rollmesh::serve
