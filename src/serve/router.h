#pragma once

#include "serve/autoscaler.h"
#include "serve/replica_handle.h"

namespace rollmesh::serve {

// Something that the router has to tell the server's front end, usually about one request.
struct RouterEvent {
  enum class Kind {
    start,   // the request was sent to a replica of the first stage
    report,  // a partial result from a stage, such as a token
    timing,  // the request left a stage: {stage, waiting, transfer, compute}, in seconds
    notice,  // a message for the log, which belongs to no request
    // Each of the following ends the request. `done` carries its output, and the others an error
    // message.
    done,
    refused,
    failed,
    unavailable,
    timed_out,
  };

  int64_t request = -1;
  Kind kind = Kind::notice;
  Payload value;
};

// A snapshot of one stage, for the code that starts replicas and for the metrics endpoint.
struct StageStatus {
  int64_t target_replicas = 0;               // the number of replicas that the autoscaler wants
  std::vector<std::vector<int64_t>> meshes;  // each replica's workers, even if it is draining
  std::map<std::string, double> metrics;
};

// Routes requests through a pipeline of stages, each of which has replicas. Intermediate tensors go
// directly from worker to worker, so the router sees only a request's input and final output. No
// method blocks. The class is not thread-safe; `RouterService` is.
//
// A request enters a stage when a replica has batch and buffer space for it, and the next stage's
// queue has room. A slow stage thus applies backpressure to the earlier ones, until the first queue
// fills and `submit` rejects requests. If a replica is lost, its requests are replayed from the
// first stage.
class Router {
 public:
  explicit Router(RouterConfig config);

  // Returns the new request's id, or nothing if the first stage's queue is full.
  std::optional<int64_t> submit(Payload input);
  // Drops the request, which produces no further events. An unknown id is ignored.
  void cancel(int64_t request);
  void add_replica(int64_t stage, StageProgram program);
  // If the stage has no replica, makes the requests that reach it fail with `reason` until one is
  // added.
  void mark_unavailable(int64_t stage, const std::string& reason);

  // Handles the replicas' messages, enforces timeouts, autoscales, and dispatches queued requests.
  void advance();
  std::vector<RouterEvent> take_events() { return std::exchange(events_, {}); }
  [[nodiscard]] std::vector<StageStatus> status() const;

 private:
  using ReplicaPointer = std::shared_ptr<ReplicaHandle>;

  // A request that has been submitted and has not yet ended.
  struct RoutedRequest {
    Payload input;  // kept for replays
    Json metadata;  // the input's metadata, with what the stages so far have added
    Json reports = Json::array();
    int64_t stage = 0;
    // The previous stage's output, held here while the request is queued.
    std::shared_ptr<const BufferLease> source;
    std::optional<int64_t> assignment_id;  // empty while the request is queued
    // How often a replica was lost while running the request, or its input failed to transfer. A
    // report from a stage that can resume is lasting progress, and resets the count.
    int64_t failed_attempts = 0;
    Stopwatch age;
    Stopwatch since_enqueued;
  };

  // One request's stay on one replica. If the request is cancelled, the assignment remains until
  // the replica has finished with its buffers, so that a late transfer still has a place to land.
  struct Assignment {
    int64_t request;
    int64_t stage;
    ReplicaPointer replica;
    int64_t dp_rank;
    std::unique_ptr<BufferLease> input;
    std::unique_ptr<BufferLease> output;
    std::shared_ptr<const BufferLease> source;  // the previous stage's output, until it is fetched
    int64_t pending_fetches = 0;                // workers that are still fetching the input
    std::optional<std::string> fetch_error;
    Stopwatch age;
    double transfer_seconds = 0;
  };

  struct StageState {
    StageConfig config;
    Autoscaler autoscaler;
    std::set<int64_t> queue;  // request ids, oldest first, so a replayed request goes first
    std::vector<ReplicaPointer> replicas;
    std::optional<std::string> unavailable_reason;
    double busy_seconds = 0;
    int64_t lost_replicas = 0;
    int64_t replays = 0;
  };

  // Queueing, dispatch and autoscaling, defined in router_dispatch.cpp.
  void enqueue(int64_t request_id, int64_t stage, std::shared_ptr<const BufferLease> source);
  void dispatch();
  // Whether the stage must start no more requests, because the next stage's queue is longer than
  // that stage could run at once with its maximum number of replicas.
  [[nodiscard]] bool is_backpressured(int64_t stage) const;
  // Returns the best replica that has room for the request, or null if none has.
  [[nodiscard]] ReplicaPointer choose_replica(const StageState& stage,
                                              const RoutedRequest& request) const;
  // Reserves the replica's buffers for the request, and starts the transfer of its input.
  void open_assignment(int64_t request_id, const ReplicaPointer& replica);
  // Tells the replica to run an assignment whose input is ready.
  void start_assignment(int64_t assignment_id);
  void autoscale(int64_t index);

  // The handlers of replicas' messages and failures, defined in router.cpp.
  void poll_replica(const ReplicaPointer& replica, StageState& stage);
  void on_input_fetched(int64_t assignment_id, const std::optional<std::string>& error);
  void on_update(ReplicaUpdate update, std::vector<at::Tensor>& tensors);
  // Acts on an assignment's final update: queues the request for the next stage, or ends it.
  void leave_stage(Assignment assignment, ReplicaUpdate update, std::vector<at::Tensor>& tensors);
  Assignment close_assignment(int64_t assignment_id);
  // Evicts a failed replica, and replays the requests that were on it or whose tensors it held.
  void on_replica_lost(const ReplicaPointer& replica, const std::string& reason);
  // Restarts a request from the first stage, or fails it if it has used up its replays.
  void replay(int64_t request_id, bool counts_as_failure, const std::string& reason);
  void check_deadlines();
  void fail(int64_t request_id, RouterEvent::Kind kind, const std::string& reason);

  RouterConfig config_;
  std::vector<StageState> stages_;
  std::map<int64_t, RoutedRequest> requests_;
  std::map<int64_t, Assignment> assignments_;
  std::vector<RouterEvent> events_;
  int64_t next_request_ = 0;
  int64_t next_assignment_ = 0;
};

}  // namespace rollmesh::serve
