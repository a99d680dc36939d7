#pragma once

#include <mutex>
#include <thread>

#include "base/file_descriptor.h"
#include "serve/router.h"

namespace rollmesh::serve {

// A router with a thread of its own, so that hand-offs never wait for the front. Any thread may use
// it. It must be closed before its pool.
class RouterService {
 public:
  RouterService(control::WorkerPool& pool, RouterConfig rules);

  // As the router's.
  std::optional<int64_t> submit(Payload input);
  void cancel(int64_t request);
  void add_replica(int64_t stage, StageProgram program);
  void give_up(int64_t stage, const std::string& reason);
  [[nodiscard]] std::vector<StageStatus> status();

  // Readable while there are events.
  [[nodiscard]] int descriptor() const { return bell_.get(); }
  std::vector<RouterEvent> take_events();
  void close() { thread_ = {}; }

 private:
  void with_router(c10::function_ref<void()> use);

  std::mutex mutex_;
  Router router_;
  FileDescriptor bell_;
  bool is_ringing_ = false;
  std::jthread thread_;
};

}  // namespace rollmesh::serve
