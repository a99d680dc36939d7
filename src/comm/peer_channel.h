#pragma once

#include <optional>

#include "base/trace.h"
#include "comm/mailbox.h"

namespace rollmesh::comm {

// A failure that most likely follows from another worker's.
class PeerError : public WorkerError {
 public:
  using WorkerError::WorkerError;
};

// Heartbeats find dead and frozen workers. This only ends a wait for one that is alive but astray.
inline constexpr Seconds peer_timeout = std::chrono::minutes(30);

// What a command that is running has to do with the world: messages to and from the other workers
// that run it, under topics of its choice. Those that it leaves unread are dropped.
class PeerChannel {
 public:
  struct PeerMessage {
    int64_t sender;
    Message message;
  };

  [[nodiscard]] virtual int64_t rank() const = 0;
  // Never blocks. Nobody may change the tensors until the receiver has them.
  virtual void send(int64_t receiver, const std::string& topic, Message message) = 0;
  // The oldest on that topic, from anybody unless a sender is named, or nothing if the time is up.
  // Throws PeerError once a worker has been lost or the job has ended.
  virtual std::optional<PeerMessage> receive(const std::string& topic,
                                             std::optional<int64_t> sender, Seconds timeout) = 0;

  // Counts its own calls, from 0 in each command. Workers that go through the same rounds of talk
  // thus agree on each round's number, and can give it a topic of its own.
  virtual int64_t begin_round() = 0;

  // They hold until the command ends.
  virtual void set_receive_targets(ReceiveTargets places) = 0;

  // Whether nobody wants the answer any more. Workers learn that at different times, so those that
  // work in step must agree on it before they act.
  [[nodiscard]] virtual bool is_cancelled() const = 0;
  // Null unless the controller wants the command's spans.
  [[nodiscard]] virtual Trace* trace() = 0;

 protected:
  ~PeerChannel() = default;
};

}  // namespace rollmesh::comm
