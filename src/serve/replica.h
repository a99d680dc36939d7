#pragma once

#include "control/worker_group.h"
#include "serve/protocol.h"

namespace rollmesh::serve {

// How to run a stage on workers that have loaded it.
struct Program {
  control::WorkerGroup group;
  std::string call;
  Json arguments = Json::object();
  // For each worker of the mesh, which of an input's tensors it needs. If empty, all.
  std::vector<control::Names> wanted = {};
};

// The router's end of one replica.
class Replica {
 public:
  Replica(Program program, bool is_last);

  void send(const Order& order, std::vector<at::Tensor> tensors = {}) const;
  // Each of its workers fetches its part of a visit's input, and says so.
  void gather(int64_t visit, const std::vector<spec::Held>& sources) const;
  [[nodiscard]] std::vector<spec::Held> hold(int64_t result) const;
  // Throws if the replica has failed.
  std::optional<control::Answer> poll() { return command_.poll(); }
  // Ends its workers. New ones take their seats.
  void dismiss();

  [[nodiscard]] const std::vector<int64_t>& mesh() const { return program_.group.placement().mesh; }
  [[nodiscard]] bool is_gone() const { return is_gone_; }

  // The router's books:
  int64_t visits = 0;
  int64_t input_bytes = 0;   // reserved
  int64_t output_bytes = 0;  // that wait for the next stage
  int64_t lots = 0;          // of either
  int64_t newest_visit = -1;
  int64_t lone_visit = -1;  // one that must have no company
  bool is_draining = false;
  Gauges gauges;
  Stopwatch silence;

 private:
  Program program_;
  control::Future command_;
  bool is_gone_ = false;
};

// Tensors on a replica's workers, or room for them. They count against its buffers while this
// lives.
class Lot {
 public:
  using Account = int64_t Replica::*;

  Lot(std::shared_ptr<Replica> replica, int64_t result, Account account);
  Lot(const Lot&) = delete;
  Lot& operator=(const Lot&) = delete;
  ~Lot();

  void set_bytes(int64_t bytes);
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  [[nodiscard]] const std::shared_ptr<Replica>& replica() const { return replica_; }
  [[nodiscard]] const std::vector<spec::Held>& handles() const { return handles_; }

 private:
  std::shared_ptr<Replica> replica_;
  std::vector<spec::Held> handles_;
  Account account_;
  int64_t bytes_ = 0;
};

}  // namespace rollmesh::serve
