#pragma once

#include <deque>
#include <exception>
#include <map>
#include <set>

#include "base/trace.h"
#include "control/result_store.h"

namespace rollmesh::control {

class WorkerPool;

struct Response {
  int64_t slot = 0;  // which item or worker of the command it is for
  int64_t worker = 0;
  Message value;
  schema::ResultRef kept;  // null unless the worker kept a result
  double seconds = 0;      // of the worker's time
};

// The answers to a command. Dropping the last copy before they have all come cancels it.
// Waits throw its failure or the pool's, and call `check` several times a second.
class Future {
 public:
  // The next to come. There must be one left.
  Response next(const CancelCheck& check = {});
  // The same if one has come, with no wait. What came before a failure is still returned.
  std::optional<Response> poll();
  // All that `next` has not taken, in the order of their slots.
  std::vector<Response> get(const CancelCheck& check = {});
  // Whether `get` would return at once, after waiting at most that long.
  [[nodiscard]] bool is_done(Seconds timeout) const;

  // To a worker whose question `next` has returned.
  void reply(int64_t worker, Message value) const;
  // Has one of its workers fetch a result under that id, and say so in `gathered_slot`.
  void gather(int64_t worker, int64_t id, const std::vector<schema::ResultRef>& sources,
              const std::optional<TensorNames>& wanted) const;

 private:
  friend WorkerPool;
  struct State;

  Future(WorkerPool& pool, std::shared_ptr<State> state);
  void wait(c10::function_ref<bool()> condition, const CancelCheck& check) const;
  void check_failure() const;

  WorkerPool* pool_;
  std::shared_ptr<State> state_;  // with a deleter that cancels
};

// One worker's part of a command.
struct WorkerCommand {
  int64_t worker = 0;
  Message arguments;
  Json items;
  std::vector<int64_t> slots;  // of the answers that it owes
};

// The controller's end of all of a job's workers. Any thread may use it.
//
// A worker that is lost, or that throws in a command, fails that command with its rank and its
// call. Unless failures are confined, the first one fails every wait from then on.
class WorkerPool final : comm::Mailbox::Reader {
 public:
  explicit WorkerPool(std::shared_ptr<comm::Mailbox> mailbox);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  [[nodiscard]] int64_t size() const { return size_; }
  // By rank.
  [[nodiscard]] std::vector<std::string> hosts() const;
  // The workers that have joined, at the start or in another's place, and are not lost.
  [[nodiscard]] std::set<int64_t> live_workers() const;
  // Whether it has joined, even if it is lost.
  [[nodiscard]] bool has_joined(int64_t worker) const;

  // All workers see commands in one order, so their collectives match. `inputs` are kept until all
  // its workers are done, even if it is cancelled.
  Future submit(const std::string& call, std::vector<WorkerCommand> orders,
                std::vector<schema::ResultRef> inputs = {});

  // The worker releases the result with the last copy of this.
  [[nodiscard]] schema::ResultRef hold(int64_t worker, int64_t id) const;
  // Sleeps until a count of messages and losses differs from `seen`, at most that long. Returns it.
  int64_t wait_for_activity(int64_t seen, Seconds timeout) const;  // NOLINT(*-nodiscard)

  // For a job that outlives its workers. The others are told of each loss, and go on.
  void isolate_failures();
  // Makes a worker lost. It ends, if it can.
  void evict(int64_t worker);

  // Throws the failure, if there is one.
  void check() const;
  // Makes this the failure, unless there is one.
  void abort(const std::string& reason);
  // Why a worker has asked for the run to stop, if one has.
  [[nodiscard]] std::optional<std::string> stop_request() const;
  // It gets a span per answer, in the lane after the worker's rank.
  void trace_into(std::shared_ptr<Trace> trace);

  // Ends the workers, and tells them why; "" means that the job is done. Nothing works afterwards.
  void close(const std::string& reason);

 private:
  friend Future;

  void read(int64_t sender, Message message) override;
  void lose(int64_t member, const std::string& report) override;
  [[nodiscard]] std::shared_ptr<Future::State> find_open(int64_t id) const;
  void fail(const std::shared_ptr<Future::State>& state, const std::exception_ptr& failure);
  void add_answer(int64_t sender, Message message);
  void add_spans(const std::string& call, int64_t worker, double seconds, const Json& spans);

  std::shared_ptr<comm::Mailbox> mailbox_;
  int64_t size_;

  // Under the mailbox's lock:
  int64_t next_id_ = 0;
  std::map<int64_t, std::shared_ptr<Future::State>> open_;
  std::exception_ptr failure_;
  std::optional<std::string> stop_request_;
  std::set<int64_t> present_;
  std::set<int64_t> latecomers_;
  bool confines_failures_ = false;
  int64_t news_ = 0;
  std::shared_ptr<Trace> trace_;
};

}  // namespace rollmesh::control
