#pragma once

#include <deque>
#include <exception>
#include <map>
#include <set>

#include "base/trace.h"
#include "control/result_store.h"

namespace rollmesh::control {

class WorkerPool;

// One response of a worker to a command.
struct Response {
  int64_t slot = 0;  // the index of the item or worker that this is for; see protocol.h
  int64_t worker = 0;
  Message value;
  schema::ResultRef result;  // the result that the worker stored, or null
  double seconds = 0;        // the worker's time since its last response or the command's start
};

// The pending responses of one command. Destroying the last copy before all have arrived cancels
// the command. Waits throw if the command or the pool has failed, and call `check` several times a
// second.
class Future {
 public:
  // Waits for the next response, in order of arrival. The command must still have one to give.
  Response next(const CancelCheck& check = {});
  // Returns the next response if one has arrived, without waiting. After a failure it first returns
  // the responses that arrived earlier, and then throws.
  std::optional<Response> poll();
  // Waits for the command to finish, and returns the responses not yet taken, sorted by slot.
  std::vector<Response> get(const CancelCheck& check = {});
  // Waits up to `timeout` for the command to finish or fail, and returns whether it has. Throws if
  // it had already failed.
  [[nodiscard]] bool is_done(Seconds timeout) const;

  // Sends a message to the running command, which reads it with `Command::receive_from_controller`.
  void send_to_worker(int64_t worker, Message value) const;
  // Makes `worker`, which must be running this command, fetch `sources` in the background and store
  // them as result `id`. With `wanted`, it fetches only the tensors with those names. The outcome
  // arrives as a response in `fetch_done_slot`.
  void start_fetch(int64_t worker, int64_t id, const std::vector<schema::ResultRef>& sources,
                   const std::optional<TensorNames>& wanted) const;

 private:
  friend WorkerPool;
  struct State;

  Future(WorkerPool& pool, std::shared_ptr<State> state);
  void wait(c10::function_ref<bool()> condition, const CancelCheck& check) const;
  void check_failure() const;

  WorkerPool* pool_;
  std::shared_ptr<State> state_;  // shared by all copies, with a deleter that cancels the command
};

// One worker's part of a command.
struct WorkerCommand {
  int64_t worker = 0;
  Message arguments;
  Json items;                  // this worker's share of the command's items, such as prompts
  std::vector<int64_t> slots;  // the slot of each response that the worker must send
};

// The controller's interface to all the workers of a job. It is thread-safe.
//
// A command fails if one of its workers is lost or its handler throws, and the error names the
// worker and the command. By default the first failure also fails the pool, so every current and
// later wait throws it. `isolate_failures` changes that.
class WorkerPool final : comm::Mailbox::Handler {
 public:
  explicit WorkerPool(std::shared_ptr<comm::Mailbox> mailbox);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  // Returns the number of original workers, not counting replacements.
  [[nodiscard]] int64_t size() const { return size_; }
  // Returns an id of each worker's host, by rank. Workers on the same machine have equal ids.
  [[nodiscard]] std::vector<std::string> hosts() const;
  // Returns the ranks of the original and replacement workers that are neither lost nor stopped.
  [[nodiscard]] std::set<int64_t> live_workers() const;
  // Returns whether `worker` has ever joined the job, even if it has since been lost.
  [[nodiscard]] bool has_joined(int64_t worker) const;

  // Sends each worker its part of a command, to be run by the handler called `name`. All workers
  // receive commands in the same order, so their collectives match. `inputs` are kept alive until
  // all of the command's workers have finished, even if the command is cancelled.
  Future submit(const std::string& name, std::vector<WorkerCommand> parts,
                std::vector<schema::ResultRef> inputs = {});

  // Returns an owning reference to result `id` on `worker`. When its last copy is destroyed, the
  // worker is told to free the result.
  [[nodiscard]] schema::ResultRef make_result_ref(int64_t worker, int64_t id) const;
  // Waits up to `timeout` for the count of received messages and lost workers to differ from
  // `seen`. Returns the current count, which the caller passes as `seen` next time.
  int64_t wait_for_activity(int64_t seen, Seconds timeout) const;  // NOLINT(*-nodiscard)

  // Makes a failure affect only the commands involved and not the pool, for a job that survives the
  // loss of workers. The pool then tells the remaining workers about each loss.
  void isolate_failures();
  // Disconnects a worker and treats it as lost. Unless it is frozen, the worker then shuts down.
  void evict(int64_t worker);

  // Throws the pool's failure if there is one, or std::logic_error if the pool is closed.
  void check_failure() const;
  // Fails the pool with a WorkerError that gives `reason`, unless it has already failed.
  void abort(const std::string& reason);
  // Returns the reason from the latest `Worker::request_stop`, or nullopt if no worker has asked.
  [[nodiscard]] std::optional<std::string> stop_request() const;
  // Starts tracing. Each response adds its own span and the worker's spans, in lane 1 + rank.
  void trace_into(std::shared_ptr<Trace> trace);

  // Tells the workers to stop, and waits briefly for them to confirm. `reason` is "" if the job
  // succeeded. The pool cannot be used afterwards.
  void close(const std::string& reason);

 private:
  friend Future;

  void on_message(int64_t sender, Message message) override;
  void on_member_lost(int64_t member, const std::string& reason) override;
  [[nodiscard]] std::shared_ptr<Future::State> find_pending(int64_t id) const;
  void fail(const std::shared_ptr<Future::State>& state, const std::exception_ptr& failure);
  void add_response(int64_t sender, Message message);
  void add_spans(const std::string& name, int64_t worker, double seconds, const Json& spans);

  std::shared_ptr<comm::Mailbox> mailbox_;
  int64_t size_;

  // The mailbox's lock guards the members below.
  int64_t next_id_ = 0;
  std::map<int64_t, std::shared_ptr<Future::State>> pending_;  // unfinished commands, by id
  std::exception_ptr failure_;
  std::optional<std::string> stop_request_;
  std::set<int64_t> live_workers_;
  std::set<int64_t> replacements_;  // every replacement worker that has joined
  bool isolates_failures_ = false;
  int64_t activity_count_ = 0;  // messages received plus workers lost
  std::shared_ptr<Trace> trace_;
};

}  // namespace rollmesh::control
