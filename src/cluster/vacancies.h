#pragma once

#include <optional>

#include "cluster/membership.h"

// How workers join a job that is already running, as a server's do.
//
// A slot is an original rank. The controller offers each slot that has no worker, under a rank that
// nobody has had yet, and the first process to take the offer joins with that rank. That process
// may run on any host.
namespace rollmesh::cluster {

// Makes a process whose ranks are all held wait for an offer, where it would be refused at once.
void allow_replacements(const Membership& controller);
bool allows_replacements(const Store& store);

// Offers `slot` under a new rank, unless its last offer is still open.
void offer_slot(const Membership& controller, int64_t slot);
// Waits for an open offer of one of `slots`, takes it and returns its rank. Returns nullopt at the
// timeout. `workers` is the job's number of slots.
std::optional<int64_t> take_offer(const Store& store, const std::vector<int64_t>& slots,
                                  int64_t workers, const WaitOptions& options);

// Lets a job form without the workers of `request.ranks`, whose slots it can offer later. Call it
// while the controller waits for the members. It is defined in membership.cpp, beside `join`.
void join_as_absent(const Rendezvous& rendezvous, const JoinRequest& request);
// Returns whether `member` only holds the place of such a worker. It then has nothing but metadata.
inline bool is_absent(const Member& member) { return member.process == 0; }

}  // namespace rollmesh::cluster
