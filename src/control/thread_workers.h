#pragma once

#include <thread>

#include "control/worker.h"
#include "control/worker_pool.h"

namespace rollmesh::control {

// A pool whose workers are threads of this process.
class ThreadWorkers {
 public:
  using Serve = std::function<void(control::Worker&)>;

  ThreadWorkers(int64_t workers, const Serve& serve)
      : ThreadWorkers(comm::make_local_mailboxes(workers), serve) {}

  // The last mailbox is the controller's.
  ThreadWorkers(const std::vector<std::shared_ptr<comm::Mailbox>>& mailboxes, const Serve& serve)
      : pool_(mailboxes.back()) {
    for (int64_t rank = 0; rank < pool_.size(); ++rank) {
      threads_.emplace_back([mailbox = mailboxes[rank], serve] {
        control::Worker worker(mailbox);
        serve(worker);
      });
    }
  }

  control::WorkerPool& pool() { return pool_; }

 private:
  std::vector<std::jthread> threads_;  // joined after the pool has stopped them
  control::WorkerPool pool_;
};

}  // namespace rollmesh::control
