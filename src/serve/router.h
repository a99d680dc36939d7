#pragma once

#include "serve/autoscaler.h"
#include "serve/replica_handle.h"

namespace rollmesh::serve {

struct RouterEvent {
  enum class Kind {
    start,   // the first stage has it
    report,  // what a stage reported
    timing,  // {stage, waiting, transfer, compute} in seconds, as a request leaves a stage
    notice,  // a sentence for the log, about no request
    // Each of the rest is a request's last. All but the first have a sentence.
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

struct StageStatus {
  int64_t wanted = 0;                        // replicas
  std::vector<std::vector<int64_t>> meshes;  // of those that it has, draining or not
  std::map<std::string, double> figures;
};

// Takes requests through the stages. It sees no tensor but those that enter and leave, and never
// waits. It is for one thread at a time.
//
// A request enters a stage when a replica has a place and buffers for it, and the next stage's
// queue has room. So a slow stage holds up those before it, until the first queue is full.
class Router {
 public:
  explicit Router(RouterConfig rules);

  // Its id, or nothing if the queue is full.
  std::optional<int64_t> submit(Payload input);
  // No event follows.
  void cancel(int64_t request);
  void add_replica(int64_t stage, StageProgram program);
  // If it has no replica, requests fail with that reason until it has one again.
  void give_up(int64_t stage, const std::string& reason);

  // Acts on what the replicas have said, and on the time.
  void advance();
  std::vector<RouterEvent> take_events() { return std::exchange(events_, {}); }
  [[nodiscard]] bool has_events() const { return !events_.empty(); }
  [[nodiscard]] std::vector<StageStatus> status() const;

 private:
  using ReplicaPointer = std::shared_ptr<ReplicaHandle>;

  struct RoutedRequest {
    Payload input;
    Json metadata;
    Json reports = Json::array();
    int64_t stage = 0;
    std::shared_ptr<const BufferLease> source;  // the stage before's output, while it is queued
    std::optional<int64_t> visit;
    int64_t strikes = 0;  // replicas that were lost under it since it last got further
    Stopwatch age;
    Stopwatch in_stage;
  };

  // It outlives a request that is cancelled, until its replica is done with its buffers.
  struct Assignment {
    int64_t request;
    int64_t stage;
    ReplicaPointer replica;
    std::unique_ptr<BufferLease> input;
    std::unique_ptr<BufferLease> output;
    std::shared_ptr<const BufferLease> source;  // during the transfer
    int64_t awaited = 0;                        // workers that are still fetching
    std::optional<std::string> fault;
    Stopwatch age;
    double transfer_seconds = 0;
  };

  struct StageState {
    StageConfig rules;
    Autoscaler scaler;
    std::set<int64_t> queue;  // by age, so a replayed request goes first
    std::vector<ReplicaPointer> replicas;
    std::optional<std::string> fault;
    double busy_seconds = 0;
    int64_t losses = 0;
    int64_t replays = 0;
  };

  // Entering a stage, in dispatch.cpp.
  void enqueue(int64_t id, int64_t stage, std::shared_ptr<const BufferLease> source);
  void dispatch();
  [[nodiscard]] bool is_held_up(int64_t stage) const;
  [[nodiscard]] ReplicaPointer choose(const StageState& stage, const RoutedRequest& request) const;
  void open_visit(int64_t id, const ReplicaPointer& replica);
  void start(int64_t visit);
  void scale(int64_t index);

  // What replicas say, and what becomes of them.
  void listen(const ReplicaPointer& replica, StageState& stage);
  void hear_gathered(int64_t id, const std::optional<std::string>& fault);
  void hear(ReplicaUpdate update, std::vector<at::Tensor>& tensors);
  void leave(Assignment visit, ReplicaUpdate update, std::vector<at::Tensor>& tensors);
  Assignment close_visit(int64_t id);
  void lose(const ReplicaPointer& replica, const std::string& reason);
  void replay(int64_t id, bool is_strike, const std::string& reason);
  void check_deadlines();
  void fail(int64_t id, RouterEvent::Kind kind, const std::string& reason);

  RouterConfig rules_;
  std::vector<StageState> stages_;
  std::map<int64_t, RoutedRequest> requests_;
  std::map<int64_t, Assignment> visits_;
  std::vector<RouterEvent> events_;
  int64_t next_request_ = 0;
  int64_t next_visit_ = 0;
};

}  // namespace rollmesh::serve
