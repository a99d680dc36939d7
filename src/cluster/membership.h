#pragma once

#include <map>
#include <string>
#include <vector>

#include "cluster/tcp_store.h"

namespace rollmesh::cluster {

// Workers' ranks count from 0.
inline constexpr int64_t controller_rank = -1;

// What every process of a job is told.
struct Rendezvous {
  std::string host;  // of the store
  int port = 0;
  int64_t workers = 0;
  std::string token;
  std::string version;    // of the software, which must be the same everywhere
  std::string interface;  // for the job's traffic; if empty, the one that leads to the store
  Seconds join_timeout{};
  Seconds timeout{};  // after which a silent member counts as lost
};

// What one worker is told.
struct JoinRequest {
  std::vector<int64_t> ranks;  // it takes the first that is free
  // 0 joins whichever controller is newest, and waits for the next if its ranks are taken.
  int64_t generation = 0;
  std::map<std::string, std::string> notes;  // for the other members to read
  // Above 0, it joins a job that is running, in place of that many who held the first of `ranks`.
  int64_t predecessors = 0;
};

struct Member {
  std::string host;
  std::string address;
  int64_t process = 0;
  // Its Linux namespaces, by names that no other machine's have.
  std::string ipc_namespace;
  std::string network_namespace;
  std::map<std::string, std::string> notes;
};

// One process's place in a job. Processes may start in any order, and each waits for all.
// A process that may not join gets an InputError that says why, and the job goes on without it.
class Membership {
 public:
  // For the controller: begins a new generation.
  static Membership start_as_controller(const Rendezvous& rendezvous, const CancelCheck& check);
  static Membership join(const Rendezvous& rendezvous, const JoinRequest& candidate,
                         const CancelCheck& check);

  [[nodiscard]] int64_t rank() const { return rank_; }
  // Those who began the job.
  [[nodiscard]] const std::map<int64_t, Member>& members() const { return members_; }
  // A worker that replaces another has a new rank, so that nothing meant for the old one reaches
  // it. Its seat, the rank of the first in that line, says where it is.
  [[nodiscard]] int64_t original_rank(int64_t rank) const;
  [[nodiscard]] std::vector<int64_t> workers() const;
  [[nodiscard]] const Store& store() const { return store_; }
  [[nodiscard]] Seconds timeout() const { return timeout_; }

  // "worker 2 (process 4711 on node7)"
  [[nodiscard]] std::string name(int64_t rank) const;
  [[nodiscard]] Address address(int64_t rank, int port = 0) const;

  // Each waits for at most `timeout`, and then names the workers that are missing.
  void barrier(const std::string& name, const std::vector<int64_t>& ranks) const;
  // Every member's value, the controller's too.
  [[nodiscard]] std::map<int64_t, Json> gather(
      const std::string& name, const Json& value, const CancelCheck& check = [] {}) const;

 private:
  Membership(Store store, int64_t rank, const Json& table, Seconds timeout);

  Store store_;
  int64_t rank_;
  std::map<int64_t, Member> members_;
  Seconds timeout_;
};

}  // namespace rollmesh::cluster
