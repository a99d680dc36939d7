#pragma once

#include <map>
#include <string>
#include <vector>

#include "cluster/tcp_store.h"

namespace rollmesh::cluster {

// The controller's rank. Workers have ranks from 0 up.
inline constexpr int64_t controller_rank = -1;

// The settings with which every process of a job finds and joins it.
struct Rendezvous {
  std::string host;  // the host of the job's TCP store
  int port = 0;
  int64_t workers = 0;
  std::string token;    // the secret that a process must know in order to join
  std::string version;  // Rollmesh's version, which must be the same in every process
  // The network interface for the job's traffic. If empty, the one that reaches the store is used.
  std::string interface;
  Seconds join_timeout{};  // the limit on each wait while the job forms
  Seconds timeout{};       // how long a member may be silent before it counts as lost
};

// The settings for joining a job that differ between workers.
struct JoinRequest {
  std::vector<int64_t> ranks;  // candidate ranks; the worker claims the first that is free
  // The generation to join (see `Store`). With 0, the worker joins the newest generation, or waits
  // for the next one if all of `ranks` are taken.
  int64_t generation = 0;
  std::map<std::string, std::string> metadata;  // published to all members as `Member::metadata`
  // How many earlier workers of this parent have held `ranks[0]`. If this is above 0, the worker
  // waits for the offer of a vacancy (see vacancies.h).
  int64_t predecessors = 0;
};

// What the members of a job know about one of them. A member is a worker or the controller.
struct Member {
  std::string host;
  std::string address;  // the numeric IP address at which the other members reach it
  int64_t process = 0;  // the process id
  // Ids of the process's Linux namespaces. They include the boot id, so they differ between hosts.
  std::string ipc_namespace;
  std::string network_namespace;
  std::map<std::string, std::string> metadata;
};

// One process's view of the job that it has joined: its rank, the other members and the job's
// store. Processes may start in any order, and each waits until all have joined. A process that is
// refused gets an InputError that says why, and the job is not affected.
class Membership {
 public:
  // Begins a new generation of the job, and waits for all workers to join it.
  static Membership start_as_controller(const Rendezvous& rendezvous, const CancelCheck& check);
  // Joins the job as a worker, and waits for the other members.
  static Membership join(const Rendezvous& rendezvous, const JoinRequest& request,
                         const CancelCheck& check);

  [[nodiscard]] int64_t rank() const { return rank_; }
  // Returns the controller and the original workers, by rank. Replacement workers are not listed.
  [[nodiscard]] const std::map<int64_t, Member>& members() const { return members_; }
  // Maps a replacement worker's rank to the rank of the original worker, and any other rank to
  // itself. Replacement n of rank r has rank r + n * workers, so that it never receives messages
  // meant for a predecessor. It may run on another host.
  [[nodiscard]] int64_t original_rank(int64_t rank) const;
  // Returns the ranks of the original workers.
  [[nodiscard]] std::vector<int64_t> workers() const;
  [[nodiscard]] const Store& store() const { return store_; }
  [[nodiscard]] Seconds timeout() const { return timeout_; }

  // Describes a member for error messages, as in "worker 2 (process 4711 on node7)".
  [[nodiscard]] std::string name(int64_t rank) const;
  [[nodiscard]] Address address(int64_t rank, int port = 0) const;

  // Waits until all of `ranks` have reached the barrier `name`, which can be used only once. After
  // `timeout()`, throws a WorkerError that names the missing workers.
  void barrier(const std::string& name, const std::vector<int64_t>& ranks) const;
  // Gathers one value from every member, including the controller, and returns them by rank. `name`
  // and the timeout work as in `barrier`.
  [[nodiscard]] std::map<int64_t, Json> all_gather(
      const std::string& name, const Json& value, const CancelCheck& check = [] {}) const;

 private:
  Membership(Store store, int64_t rank, const Json& table, Seconds timeout);

  Store store_;
  int64_t rank_;
  std::map<int64_t, Member> members_;
  Seconds timeout_;
};

}  // namespace rollmesh::cluster
