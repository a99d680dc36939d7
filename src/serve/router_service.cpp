#include "serve/router_service.h"

namespace rollmesh::serve {

RouterService::RouterService(control::WorkerPool& pool, RouterConfig config)
    : router_(std::move(config)), status_(router_.status()) {
  pool.isolate_failures();
  thread_ = std::jthread([this, &pool](const std::stop_token& stop) {
    constexpr Seconds tick{0.1};
    for (int64_t seen = 0; !stop.stop_requested();) {
      seen = pool.wait_for_activity(seen, tick);
      with_router([&] { router_.advance(); });
    }
  });
}

void RouterService::with_router(c10::function_ref<void()> action) {
  const std::scoped_lock lock(mutex_);
  action();
  const std::scoped_lock publishing(status_mutex_);
  status_ = router_.status();
  events_.push(router_.take_events());
}

std::optional<int64_t> RouterService::submit(Payload input) {
  std::optional<int64_t> id;
  with_router([&] { id = router_.submit(std::move(input)); });
  return id;
}

void RouterService::cancel(int64_t request) {
  with_router([&] { router_.cancel(request); });
}

void RouterService::add_replica(int64_t stage, StageProgram program) {
  with_router([&] { router_.add_replica(stage, std::move(program)); });
}

void RouterService::mark_unavailable(int64_t stage, const std::string& reason) {
  with_router([&] { router_.mark_unavailable(stage, reason); });
}

std::vector<StageStatus> RouterService::status() {
  const std::scoped_lock lock(status_mutex_);
  return status_;
}

}  // namespace rollmesh::serve
