#include <poll.h>
#include <sys/epoll.h>

#include <cmath>
#include <condition_variable>
#include <thread>

#include "comm/mailbox.h"
#include "comm/peer_connections.h"

namespace rollmesh::comm {
namespace {

int milliseconds(Seconds time) {
  return static_cast<int>(std::ceil(std::clamp(time.count(), 0.0, 3600.0) * 1000));
}

// One thread at a time sleeps on the network. If any thread is waiting, it is one of those, so the
// message that it waits for wakes it directly. Otherwise it is a thread of the mailbox's own, which
// keeps transfers and heartbeats going while the others compute.
class NetworkMailbox final : public Mailbox {
 public:
  NetworkMailbox(const cluster::Membership& membership, const CancelCheck& check,
                 bool shares_memory)
      : membership_(membership),
        peers_(membership, check, shares_memory),
        epoll_(epoll_create1(EPOLL_CLOEXEC)) {
    epoll_event none = {};
    epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, peers_.descriptor(), &none);
  }

  ~NetworkMailbox() override { stop(); }

  [[nodiscard]] int64_t rank() const override { return membership_.rank(); }
  [[nodiscard]] int64_t workers() const override { return std::ssize(membership_.workers()); }
  [[nodiscard]] std::string name(int64_t rank) const override { return membership_.name(rank); }
  [[nodiscard]] std::string host(int64_t rank) const override {
    return membership_.members().at(membership_.original_rank(rank)).address;
  }

  void set_reader(Reader* reader) override {
    stop();
    const auto held = lock();
    reader_ = reader;
    if (reader == nullptr) return;
    peers_.beat(*reader);  // connects at once, so that a death is seen at once
    peers_.wake();
    let_background_listen(true);
    background_ = std::jthread([this](const std::stop_token& stop) { run_background(stop); });
  }

  std::unique_lock<std::recursive_mutex> lock() override { return std::unique_lock(mutex_); }

  void send(int64_t receiver, Message message) override {
    const auto held = lock();
    if (!peers_.send(receiver, std::move(message))) peers_.wake();
  }

  void set_receive_targets(ReceiveTargets places) override {
    const auto held = lock();
    peers_.set_receive_targets(std::move(places));
  }

  void disconnect(int64_t member, const std::string& cause) override {
    const auto held = lock();
    peers_.lose(member, cause, *reader_);
    peers_.wake();
  }

  bool wait(c10::function_ref<bool()> condition, Seconds timeout) override {
    const Stopwatch watch;
    auto held = lock();
    if (!changed_.wait_for(held, timeout, [&] { return condition() || !has_listener_; })) {
      return false;
    }
    if (condition()) return true;
    has_listener_ = true;
    let_background_listen(false);
    pollfd network = {.fd = peers_.descriptor(), .events = POLLIN};
    do {
      make_way(held);
      poll(&network, 1, milliseconds(timeout - watch.elapsed()));
      held.lock();
      progress();
    } while (!condition() && watch.elapsed() < timeout);
    has_listener_ = false;
    let_background_listen(true);
    return condition();
  }

 private:
  void progress() {
    peers_.progress(*reader_);
    changed_.notify_all();
  }

  // A stalled network wakes its listener at once, which would leave other threads no turn.
  void make_way(std::unique_lock<std::recursive_mutex>& held) {
    const bool is_stalled = peers_.is_stalled();
    held.unlock();
    if (is_stalled) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

  void let_background_listen(bool is_listening) {
    epoll_event event = {.events = is_listening ? EPOLLIN : 0U};
    epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, peers_.descriptor(), &event);
  }

  void run_background(const std::stop_token& stop) {
    Stopwatch since_beat;
    for (auto held = lock(); !stop.stop_requested();) {
      make_way(held);
      epoll_event event = {};
      epoll_wait(epoll_.get(), &event, 1,
                 milliseconds(peers_.beat_interval() - since_beat.elapsed()));
      held.lock();
      if (since_beat.elapsed() >= peers_.beat_interval()) {
        since_beat = {};
        peers_.beat(*reader_);
        peers_.wake();
      }
      if (!has_listener_) progress();
    }
  }

  void stop() {
    if (!background_.joinable()) return;
    {
      const auto held = lock();
      background_.request_stop();
      peers_.wake();
    }
    background_.join();
  }

  cluster::Membership membership_;
  PeerConnections peers_;
  FileDescriptor epoll_;
  std::recursive_mutex mutex_;
  std::condition_variable_any changed_;
  Reader* reader_ = nullptr;
  bool has_listener_ = false;
  std::jthread background_;
};

}  // namespace

std::shared_ptr<Mailbox> open_network_mailbox(const cluster::Membership& membership,
                                              const CancelCheck& check, bool shares_memory) {
  return std::make_shared<NetworkMailbox>(membership, check, shares_memory);
}

}  // namespace rollmesh::comm
