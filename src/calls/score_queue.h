#pragma once

#include <mutex>

#include "control/worker_group.h"
#include "schema/parallel/token_balancer.h"
#include "schema/rollout.h"

namespace rollmesh::calls {

// Gathers groups into commands, so that short groups share a forward pass. Each command is for the
// replicas of one ep group, which must run their passes together. It is sent once each of them has
// a group and no room for another. All commands are sent as soon as anyone waits for one that has
// not been.
//
// It is thread-safe, because one task of a graph adds groups while another waits for their results.
class ScoreQueue {
 public:
  struct Command;
  // Where a group's response will arrive. Dropping all handles of a command cancels it.
  struct Handle {
    std::shared_ptr<Command> command;
    int64_t slot;
  };

  // The handler called `name` gets the encoded groups as its items. A replica has room for
  // `max_tokens` in each command, so with 0 it gets one group at a time.
  ScoreQueue(control::WorkerGroup workers, std::string name, Json arguments, int64_t max_tokens);

  // Gives the group to the ep group that has had the fewest tokens so far. This does not wait.
  Handle add(const schema::Group& group);
  // Sends the commands that still have room.
  void flush();

  // Sends all commands unless the group's has been sent, and returns the future of that one.
  control::Future& start(const Handle& handle);
  [[nodiscard]] bool is_done(const Handle& handle, Seconds timeout);
  // A response can be taken only once.
  control::Response take(const Handle& handle, const CancelCheck& check);

 private:
  // These two need `mutex_` to be held.
  void send(int64_t ep_group);
  void send_all();

  control::WorkerGroup workers_;
  std::string name_;
  control::Message arguments_;
  int64_t max_tokens_;
  std::mutex mutex_;  // guards the next two members, and the commands until they are sent
  schema::TokenBalancer balancer_;
  std::vector<std::weak_ptr<Command>> unsent_;  // by ep group
};

}  // namespace rollmesh::calls
