#pragma once

#include <functional>
#include <map>
#include <optional>

#include "control/protocol.h"

namespace rollmesh::control {

using TensorNames = std::vector<std::string>;

struct StoredResult {
  Message message;
  TensorNames names;  // of its tensors, where a receiver may want only some
};

// What a worker holds for others to fetch, and what it has fetched. All of it goes on while the
// worker computes. The caller holds the mailbox's lock.
class ResultStore {
 public:
  // Gets nothing, or why the result is missing.
  using Done = std::function<void(const std::optional<std::string>& fault)>;

  explicit ResultStore(comm::Mailbox& mailbox) : mailbox_(mailbox) {}

  [[nodiscard]] int64_t size() const { return std::ssize(held_) + std::ssize(gatherings_); }
  // Ids from 0 up are the controller's to give.
  int64_t new_id() { return --newest_id_; }
  void keep(int64_t id, StoredResult result) { held_[id] = std::move(result); }
  void release(int64_t id) { held_.erase(id); }
  // An empty one if it has none.
  StoredResult take(int64_t id);

  // Makes result `id` of the sources' tensors, or of those that are `wanted`. Until every source
  // has answered or is lost, the buffers are this gathering's, whatever becomes of its purpose.
  void gather(int64_t id, const std::vector<schema::ResultHandle>& sources,
              const std::optional<TensorNames>& wanted, Done done);

  void read(int64_t sender, Message message);
  void lose(int64_t member, const std::string& report);
  // The report of its loss, if it is lost.
  [[nodiscard]] std::optional<std::string> loss(int64_t member) const;

 private:
  struct PendingFetch {
    StoredResult result;
    std::vector<int64_t> awaited;
    std::optional<std::string> fault;
    Done done;
  };

  [[nodiscard]] Message hand_over(const Json& fetch) const;
  void add_part(int64_t sender, Message part);
  void settle(int64_t id, int64_t source);

  comm::Mailbox& mailbox_;
  std::map<int64_t, StoredResult> held_;
  std::map<int64_t, PendingFetch> gatherings_;
  std::map<int64_t, std::string> lost_;
  int64_t newest_id_ = 0;
};

}  // namespace rollmesh::control
