#pragma once

#include <thread>

#include "control/pool.h"
#include "control/worker.h"

namespace rollmesh::control {

// A pool whose workers are threads of this process.
class Threads {
 public:
  using Serve = std::function<void(control::Worker&)>;

  Threads(int64_t workers, const Serve& serve)
      : Threads(comm::make_local_mailboxes(workers), serve) {}

  // The last mailbox is the controller's.
  Threads(const std::vector<std::shared_ptr<comm::Mailbox>>& mailboxes, const Serve& serve)
      : pool_(mailboxes.back()) {
    for (int64_t rank = 0; rank < pool_.size(); ++rank) {
      threads_.emplace_back([mailbox = mailboxes[rank], serve] {
        control::Worker worker(mailbox);
        serve(worker);
      });
    }
  }

  control::Pool& pool() { return pool_; }

 private:
  std::vector<std::jthread> threads_;  // joined after the pool has stopped them
  control::Pool pool_;
};

}  // namespace rollmesh::control
