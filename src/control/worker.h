#pragma once

#include <deque>
#include <future>
#include <map>
#include <set>

#include "comm/process_group.h"
#include "control/result_store.h"
#include "schema/parallel/placement.h"

namespace rollmesh::control {

class Worker;

// One command, as the call that runs it sees it.
class Command {
 public:
  [[nodiscard]] const Json& arguments() const { return command_.body[3]; }
  // This worker's share of a command that was split.
  [[nodiscard]] const Json& items() const { return command_.body[4]; }
  [[nodiscard]] const std::vector<comm::Tensor>& tensors() const { return command_.tensors; }

  // Answers at once, for one of the items or else for the command. `kept` stays on this worker, and
  // the controller gets a handle to it. Whatever a call leaves unanswered gets an empty answer.
  void respond(Message value, int64_t item = 0, std::optional<Message> kept = {});

  // Only the worker that answers for a replica asks, and so only it gets replies. `listen` returns
  // those that have come, after waiting at most that long for the first.
  void send_to_controller(Message question);
  [[nodiscard]] std::vector<Message> receive_from_controller(Seconds timeout);

 private:
  friend Worker;
  Command(Worker& worker, Message command) : worker_(worker), command_(std::move(command)) {}

  [[nodiscard]] int64_t id() const { return command_.body[1]; }
  [[nodiscard]] std::string call() const { return command_.body[2]; }
  Json& slots() { return command_.body[5]; }
  void send_answer(Message value, int64_t item, std::optional<Message> kept);

  Worker& worker_;
  Message command_;
  Stopwatch since_answer_;
};

// What the layers above implement.
using CommandHandler = std::function<void(Command&)>;
using CommandHandlers = std::map<std::string, CommandHandler>;

// Runs the controller's commands one at a time, in the order in which they were sent. It is the
// exchange of the one that is running. A call that never asks whether it is cancelled runs to its
// end.
class Worker final : public comm::PeerChannel, comm::Mailbox::Reader {
 public:
  // Opens the backend of some workers, this one among them.
  using Connect = std::function<comm::Backend(const std::vector<int64_t>& ranks)>;

  explicit Worker(std::shared_ptr<comm::Mailbox> mailbox, Connect connect = {});
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  // Returns when the job has ended and no call is running.
  void serve(const CommandHandlers& calls);

  // For any thread. The job's end is known even while a call is stuck: why, or "" if it is done.
  [[nodiscard]] std::optional<std::string> await_end(Seconds timeout) const;
  void ask_to_stop(const std::string& reason);

  // For calls.
  [[nodiscard]] int64_t rank() const override { return mailbox_->rank(); }
  void send(int64_t receiver, const std::string& topic, Message message) override;
  std::optional<PeerMessage> receive(const std::string& topic, std::optional<int64_t> sender,
                                     Seconds timeout) override;
  int64_t begin_round() override { return rounds_++; }
  void set_receive_targets(comm::ReceiveTargets places) override {
    mailbox_->set_receive_targets(std::move(places));
  }
  [[nodiscard]] bool is_cancelled() const override;
  [[nodiscard]] Trace* trace() override { return is_tracing_ ? &trace_ : nullptr; }
  // Straight from the worker that holds it, which need not be idle.
  Message fetch(const schema::ResultHandle& handle);
  // Of results whose ids the controller has chosen.
  void keep(int64_t id, StoredResult result);
  StoredResult take(int64_t id);
  [[nodiscard]] int64_t count_results() const;
  // A backend is made on first use, when all the workers along the axis must ask for it.
  comm::ProcessGroup process_group(const schema::Placement& placement, schema::Axis axis,
                                   bool has_backend);

 private:
  friend Command;

  void read(int64_t sender, Message message) override;
  void lose(int64_t member, const std::string& report) override;
  void end(const std::string& reason);
  void run(const CommandHandlers& calls, Command request);
  void gather(const Json& order);
  [[nodiscard]] std::optional<std::string> find_lost_partner(std::optional<int64_t> sender) const;

  std::shared_ptr<comm::Mailbox> mailbox_;
  Connect connect_;
  std::map<std::vector<int64_t>, comm::Backend> backends_;
  Trace trace_;
  bool is_tracing_ = false;
  int64_t rounds_ = 0;  // that the running command has begun
  std::promise<std::string> ending_;
  std::shared_future<std::string> end_ = ending_.get_future();

  // Under the mailbox's lock:
  bool has_ended_ = false;
  std::deque<Message> commands_;
  std::set<int64_t> wanted_;  // commands that are neither done nor cancelled
  int64_t running_ = -1;      // the newest that has begun
  std::map<std::pair<int64_t, std::string>, std::deque<PeerMessage>>
      notes_;  // by command and topic
  ResultStore results_{*mailbox_};
  std::set<int64_t> partners_;  // those with whom it has traded notes
};

}  // namespace rollmesh::control
