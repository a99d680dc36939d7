#pragma once

#include <deque>
#include <future>
#include <map>
#include <set>

#include "comm/process_group.h"
#include "control/result_store.h"
#include "schema/parallel/device_mesh.h"

namespace rollmesh::control {

class Worker;

// A command from the controller, as its handler on a worker sees it. The indices into the message's
// body follow the layout of `MessageKind::command` in protocol.h.
class Command {
 public:
  [[nodiscard]] const Json& arguments() const { return message_.body[3]; }
  // Returns this worker's share of the items of a command from `WorkerGroup::run_shares`.
  [[nodiscard]] const Json& items() const { return message_.body[4]; }
  [[nodiscard]] const std::vector<comm::Tensor>& tensors() const { return message_.tensors; }

  // Sends the response for `items()[item]` now, or for the whole command if it has no items.
  // `result` stays on this worker, and the controller gets a reference to it. Responses that the
  // handler does not send are sent empty when it returns.
  //
  // Only one worker of a replica responds with values. On the others, this function and
  // `send_to_controller` do nothing, and `receive_from_controller` returns no messages.
  void respond(Message value, int64_t item = 0, std::optional<Message> result = {});

  // Sends a message while the command runs. The controller reads it from the command's Future.
  void send_to_controller(Message message);
  // Waits up to `timeout` for a message that the controller sent through the command's Future, and
  // then returns all that have arrived.
  [[nodiscard]] std::vector<Message> receive_from_controller(Seconds timeout);

 private:
  friend Worker;
  Command(Worker& worker, Message message) : worker_(worker), message_(std::move(message)) {}

  [[nodiscard]] int64_t id() const { return message_.body[1]; }
  [[nodiscard]] std::string name() const { return message_.body[2]; }
  // The slot of each response that this worker owes. An entry becomes null once it has been sent.
  Json& slots() { return message_.body[5]; }
  void send_response(Message value, int64_t item, std::optional<Message> result);

  Worker& worker_;
  Message message_;
  Stopwatch since_response_;
};

// Runs one kind of command on a worker. An exception from it fails the command on the controller.
using CommandHandler = std::function<void(Command&)>;
using CommandHandlers = std::map<std::string, CommandHandler>;  // by command name

// Runs the controller's commands one at a time, in the order in which they were sent. It is also
// the PeerChannel of the running command. Cancellation is cooperative: a handler that never checks
// `is_cancelled` runs to completion.
class Worker final : public comm::PeerChannel, comm::Mailbox::Handler {
 public:
  // Opens the collective backend of the workers `ranks`, which include this one.
  using OpenBackend = std::function<comm::Backend(const std::vector<int64_t>& ranks)>;

  explicit Worker(std::shared_ptr<comm::Mailbox> mailbox, OpenBackend open_backend = {},
                  comm::LinkOptions links = {});
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() = default;

  // Runs commands until the job has ended and the current handler has returned.
  void serve(const CommandHandlers& handlers);

  // Waits for the job to end, and returns the reason, which is "" if the job succeeded. Returns
  // nullopt at the timeout. Any thread may call this, and it works even while a handler is stuck.
  [[nodiscard]] std::optional<std::string> wait_for_job_end(Seconds timeout) const;
  // Asks the controller to stop the run (see `WorkerPool::stop_request`). Any thread may call this.
  void request_stop(const std::string& reason);

  // The remaining public functions are for command handlers.
  [[nodiscard]] int64_t rank() const override { return mailbox_->rank(); }
  void send(int64_t receiver, const std::string& topic, Message message) override;
  std::optional<PeerMessage> receive(const std::string& topic, std::optional<int64_t> sender,
                                     Seconds timeout) override;
  int64_t begin_round() override { return rounds_++; }
  void set_receive_targets(comm::ReceiveTargets targets) override {
    mailbox_->set_receive_targets(std::move(targets));
  }
  [[nodiscard]] int64_t message_scale() const override { return channel_.message_scale(); }
  [[nodiscard]] bool is_cancelled() const override;
  [[nodiscard]] Trace* trace() override { return is_tracing_ ? &trace_ : nullptr; }
  // Returns the channel that carries this worker's peer messages and results.
  [[nodiscard]] comm::TensorChannel& tensor_channel() { return channel_; }
  // Fetches a result directly from the worker that stores it, even if that worker is busy. Throws
  // PeerError if that worker is lost or has no such result, or after a timeout.
  Message fetch(const schema::ResultHandle& handle);
  // Stores a result for other workers to fetch, under an id that the controller has chosen.
  void store_result(int64_t id, StoredResult result);
  // Stores a result for other workers to fetch while any copy of the returned reference lives. The
  // reference must not outlive this worker.
  [[nodiscard]] schema::ResultRef share_result(Message message);
  // Removes and returns a stored or fetched result. Returns an empty result if there is none.
  StoredResult take_result(int64_t id);
  // Returns the number of stored results plus the number of fetches in progress.
  [[nodiscard]] int64_t count_results() const;
  // Returns this worker's process group along `axis`. With `has_backend`, the group uses Gloo or
  // NCCL if the worker can open one. The backend is opened on first use, so all workers of the
  // group must make that first call together.
  comm::ProcessGroup process_group(const schema::DeviceMesh& mesh, schema::Axis axis,
                                   bool has_backend);

 private:
  friend Command;

  void on_message(int64_t sender, Message message) override;
  void on_member_lost(int64_t member, const std::string& reason) override;
  void end(const std::string& reason);
  void run(const CommandHandlers& handlers, Command command);
  void start_fetch(const Json& body);
  [[nodiscard]] std::optional<std::string> find_lost_peer(std::optional<int64_t> sender) const;

  std::shared_ptr<comm::Mailbox> mailbox_;
  OpenBackend open_backend_;
  std::map<std::vector<int64_t>, comm::Backend> backends_;
  Trace trace_;
  bool is_tracing_ = false;
  int64_t rounds_ = 0;  // calls of `begin_round` in the running command
  std::promise<std::string> end_promise_;
  std::shared_future<std::string> end_reason_ = end_promise_.get_future();

  // The mailbox's lock guards the members below.
  bool has_ended_ = false;
  std::deque<Message> commands_;       // received but not started
  std::set<int64_t> active_commands_;  // ids of the commands that are neither done nor cancelled
  int64_t running_id_ = -1;            // the id of the command that started last
  // Unread peer messages, by command id and topic.
  std::map<std::pair<int64_t, std::string>, std::deque<PeerMessage>> peer_messages_;
  ResultStore results_{*mailbox_, channel_};
  // The ranks that peer messages have gone to or come from, by command id.
  std::map<int64_t, std::set<int64_t>> peers_;

  // This comes last, because messages arrive from its construction to its destruction.
  comm::TensorChannel channel_;
};

}  // namespace rollmesh::control
