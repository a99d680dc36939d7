#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/stopwatch.h"
#include "cluster/membership.h"

namespace rollmesh::comm {

using at::Tensor;
using cluster::controller_rank;

struct Message {
  Json body;
  std::vector<Tensor> tensors;
  // The first of the receiver's `ReceiveTargets` that its tensors are for, if they are for any.
  std::optional<std::uint32_t> first_target;
};

// For each sender, where its tensors are to end up. One that arrives right there is a view of its
// place, and needs no copy. That is never certain: it may be small or early, or the place be on a
// GPU.
using ReceiveTargets = std::map<int64_t, std::vector<Tensor>>;

// One member's end of a job's messages. Those between two members arrive in order.
//
// It is a monitor. The reader's functions and the conditions of `wait` run under its lock, on any
// thread, so the reader guards its own state with that lock too.
class Mailbox {
 public:
  class Reader {
   public:
    virtual void read(int64_t sender, Message message) = 0;
    // The member has died, or has been silent for too long. `report` is a sentence that names it.
    virtual void lose(int64_t member, const std::string& report) = 0;

   protected:
    ~Reader() = default;
  };

  virtual ~Mailbox() = default;

  [[nodiscard]] virtual int64_t rank() const = 0;
  // How many began the job. Those who replace them have higher ranks.
  [[nodiscard]] virtual int64_t workers() const = 0;
  [[nodiscard]] virtual std::string name(int64_t rank) const = 0;
  // The same for members that share a machine.
  [[nodiscard]] virtual std::string host(int64_t rank) const = 0;

  // Messages wait while the reader is null.
  virtual void set_reader(Reader* reader) = 0;
  [[nodiscard]] virtual std::unique_lock<std::recursive_mutex> lock() = 0;

  // Never blocks. The tensors are the mailbox's from now on: nobody may change them until the
  // receiver has answered.
  virtual void send(int64_t receiver, Message message) = 0;
  virtual void set_receive_targets(ReceiveTargets places) = 0;
  // Ends all traffic with a member, and tells the reader that it is lost. `cause` follows its name.
  virtual void disconnect(int64_t member, const std::string& cause) = 0;

  // Sleeps until the condition holds or the time is up, and returns which. Only a message or a
  // loss may change the condition. The caller must not hold the lock.
  virtual bool wait(c10::function_ref<bool()> condition, Seconds timeout) = 0;
};

// For threads of one process: a mailbox for each worker, and last the controller's.
std::vector<std::shared_ptr<Mailbox>> make_local_mailboxes(int64_t workers);

// For a process of a job, over UCX. Every member must open one at about the same time.
//
// In shared memory, all senders write to one queue of the receiver's, and one that dies in the
// middle of a message blocks it for good. The death is still reported. So only a job that ends when
// it loses a member may share memory.
std::shared_ptr<Mailbox> open_network_mailbox(const cluster::Membership& membership,
                                              const CancelCheck& check, bool shares_memory = true);

}  // namespace rollmesh::comm
