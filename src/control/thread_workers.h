#pragma once

#include <thread>

#include "control/worker.h"
#include "control/worker_pool.h"

namespace rollmesh::control {

// A WorkerPool together with its workers, which run as threads of this process.
class ThreadWorkers {
 public:
  // The main function of each worker's thread. It should call `Worker::serve`.
  using Serve = std::function<void(control::Worker&)>;

  ThreadWorkers(int64_t workers, const Serve& serve)
      : ThreadWorkers(comm::make_local_mailboxes(workers), serve) {}

  // `mailboxes` holds the workers' mailboxes by rank, followed by the controller's.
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
  // The threads are declared before the pool, so that its destructor stops them before they join.
  std::vector<std::jthread> threads_;
  control::WorkerPool pool_;
};

}  // namespace rollmesh::control
