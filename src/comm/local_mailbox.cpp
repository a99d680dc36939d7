#include <condition_variable>
#include <deque>
#include <map>

#include "comm/mailbox.h"

namespace rollmesh::comm {
namespace {

struct Hub {
  struct Slot {
    Mailbox::Reader* reader = nullptr;
    std::deque<std::pair<int64_t, Message>> waiting;
  };

  // On the sender's thread.
  void deliver(Slot& slot) {
    while (slot.reader != nullptr && !slot.waiting.empty()) {
      auto [sender, message] = std::move(slot.waiting.front());
      slot.waiting.pop_front();
      slot.reader->read(sender, std::move(message));
    }
    changed.notify_all();
  }

  std::recursive_mutex mutex;
  std::condition_variable_any changed;
  std::map<int64_t, Slot> slots;
};

class LocalMailbox final : public Mailbox {
 public:
  LocalMailbox(std::shared_ptr<Hub> hub, int64_t rank, int64_t workers)
      : hub_(std::move(hub)), rank_(rank), workers_(workers) {}

  [[nodiscard]] int64_t rank() const override { return rank_; }
  [[nodiscard]] int64_t workers() const override { return workers_; }
  [[nodiscard]] std::string name(int64_t rank) const override {
    return cluster::name_workers({rank});
  }

  [[nodiscard]] std::string host(int64_t /*rank*/) const override { return {}; }

  void set_reader(Reader* reader) override {
    const auto held = lock();
    hub_->slots[rank_].reader = reader;
    hub_->deliver(hub_->slots[rank_]);
  }

  std::unique_lock<std::recursive_mutex> lock() override { return std::unique_lock(hub_->mutex); }

  void send(int64_t receiver, Message message) override {
    const auto held = lock();
    hub_->slots[receiver].waiting.emplace_back(rank_, std::move(message));
    hub_->deliver(hub_->slots[receiver]);
  }

  void set_receive_targets(ReceiveTargets /*places*/) override {}  // nothing is copied on the way

  void disconnect(int64_t member, const std::string& cause) override {
    const auto held = lock();
    for (const auto& [reader, lost] : {std::pair(rank_, member), std::pair(member, rank_)}) {
      if (Reader* const told = hub_->slots[reader].reader)
        told->lose(lost, concat(name(lost), " ", cause, "."));
    }
    hub_->changed.notify_all();
  }

  bool wait(c10::function_ref<bool()> condition, Seconds timeout) override {
    auto held = lock();
    return hub_->changed.wait_for(held, timeout, condition);
  }

 private:
  std::shared_ptr<Hub> hub_;
  int64_t rank_;
  int64_t workers_;
};

}  // namespace

std::vector<std::shared_ptr<Mailbox>> make_local_mailboxes(int64_t workers) {
  const auto hub = std::make_shared<Hub>();
  std::vector<std::shared_ptr<Mailbox>> mailboxes;
  for (int64_t rank = 0; rank <= workers; ++rank) {
    mailboxes.push_back(
        std::make_shared<LocalMailbox>(hub, rank < workers ? rank : controller_rank, workers));
  }
  return mailboxes;
}

}  // namespace rollmesh::comm
