#pragma once

#include <mutex>
#include <thread>

#include "base/file_descriptor.h"
#include "serve/router.h"

namespace rollmesh::serve {

// A thread-safe `Router` that runs on its own thread, so that requests move between stages without
// waiting for the HTTP front end. It must be closed before its worker pool is.
class RouterService {
 public:
  RouterService(control::WorkerPool& pool, RouterConfig config);

  // Each of the next five methods calls the `Router` method of the same name, under the lock.
  std::optional<int64_t> submit(Payload input);
  void cancel(int64_t request);
  void add_replica(int64_t stage, StageProgram program);
  void mark_unavailable(int64_t stage, const std::string& reason);
  [[nodiscard]] std::vector<StageStatus> status();

  // A file descriptor for an event loop to poll. It is readable while `take_events` has events to
  // return.
  [[nodiscard]] int descriptor() const { return event_fd_.get(); }
  std::vector<RouterEvent> take_events();
  // Stops and joins the router's thread.
  void close() { thread_ = {}; }

 private:
  // Calls `action` under the lock, and signals the event descriptor if there are new events.
  void with_router(c10::function_ref<void()> action);

  std::mutex mutex_;
  Router router_;
  FileDescriptor event_fd_;
  bool is_signaled_ = false;
  std::jthread thread_;
};

}  // namespace rollmesh::serve
