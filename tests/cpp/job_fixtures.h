#pragma once

#include <future>

#include "control/thread_workers.h"

namespace rollmesh::testing {

inline cluster::Rendezvous rendezvous_at(const cluster::StoreServer& server, int64_t workers) {
  return {.host = "127.0.0.1",
          .port = server.port(),
          .workers = workers,
          .token = "secret",
          .version = "1",
          .join_timeout = Seconds(20),
          .timeout = Seconds(20)};
}

inline std::future<cluster::Membership> start_joining(const cluster::Rendezvous& rendezvous,
                                                      const cluster::JoinRequest& request) {
  return std::async(std::launch::async,
                    [=] { return cluster::Membership::join(rendezvous, request, [] {}); });
}

// Forms a job from threads of this process. Returns the workers' memberships by rank, followed by
// the controller's.
inline std::vector<cluster::Membership> form_job(const cluster::Rendezvous& rendezvous) {
  std::vector<std::future<cluster::Membership>> joining;
  for (int64_t rank = 0; rank < rendezvous.workers; ++rank) {
    joining.push_back(start_joining(rendezvous, {.ranks = {rank}}));
  }
  const cluster::Membership controller =
      cluster::Membership::start_as_controller(rendezvous, [] {});
  std::vector<cluster::Membership> members;
  for (auto& member : joining) members.push_back(member.get());
  members.push_back(controller);
  return members;
}

// Opens the members' network mailboxes concurrently, because each waits for all the others.
inline std::vector<std::shared_ptr<comm::Mailbox>> open_mailboxes(
    const std::vector<cluster::Membership>& members) {
  std::vector<std::future<std::shared_ptr<comm::Mailbox>>> opening;
  for (const cluster::Membership& member : members) {
    opening.push_back(std::async(std::launch::async,
                                 [member] { return comm::open_network_mailbox(member, [] {}); }));
  }
  std::vector<std::shared_ptr<comm::Mailbox>> mailboxes;
  for (auto& mailbox : opening) mailboxes.push_back(mailbox.get());
  return mailboxes;
}

}  // namespace rollmesh::testing
