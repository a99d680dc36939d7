#include "cluster/membership.h"

#include <array>
#include <climits>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>

#include "cluster/vacancies.h"

namespace rollmesh::cluster {

ROLLMESH_JSON(Member, host, address, process, ipc_namespace, network_namespace, metadata)

namespace {

// The first value that a controller publishes in a generation. It is signed with the token alone.
// Every later value is signed with the token and the random salt, so a signature captured from one
// job cannot be replayed in another.
struct JobHeader {
  std::string salt;
  int64_t workers = 0;
  std::string version;
};
ROLLMESH_JSON(JobHeader, salt, workers, version)

// What a process writes to the store to claim a rank.
struct RankClaim {
  Member member;
  std::string store_address;  // the address at which this process reached the store
  std::string nonce;          // random, to tell apart two processes that claim one rank
};
ROLLMESH_JSON(RankClaim, member, store_address, nonce)

struct StoreConnection {
  StorePointer store;
  RankClaim claim;
};

std::string random_hex() {
  std::random_device device;
  return concat(std::hex, device(), device(), device(), device());
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Returns an id of this process's Linux namespace of `kind` ("ipc" or "net"). The id is unique
// across hosts.
std::string namespace_id(const std::string& kind) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  // A kernel without namespaces has no such link, and then the boot id alone is the id.
  std::error_code ignored;
  return boot + std::filesystem::read_symlink("/proc/self/ns/" + kind, ignored).string();
}

std::vector<int64_t> list_ranks(int64_t workers) {
  std::vector<int64_t> ranks(workers);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::string describe_job(const Rendezvous& rendezvous) {
  return concat("the job at ", rendezvous.host, ":", rendezvous.port);
}

// Connects to the job's store, retrying until the timeout. Unless an interface is configured, the
// member's address is the local end of a connection to the store, because a host's own name may
// resolve to loopback or not at all.
StoreConnection connect(const Rendezvous& rendezvous, const WaitOptions& wait_options) {
  std::optional<Address> configured;
  if (!rendezvous.interface.empty()) configured = Address::of_interface(rendezvous.interface);
  std::optional<Address> server;
  std::optional<Address> local;
  const auto is_reached = [&] {
    server = Address::resolve(rendezvous.host, rendezvous.port);
    if (!server && rendezvous.host == host_name()) {
      server = Address::resolve("127.0.0.1", rendezvous.port);
    }
    local = server ? route_to(*server) : std::nullopt;
    return local.has_value();
  };
  if (!poll_until(is_reached, wait_options) || !server || !local) {
    throw WorkerError(concat(
        describe_job(rendezvous), server ? " did not answer" : " did not resolve", " within ",
        wait_options.timeout.count(), " s. Check that address, and that rank 0 runs there."));
  }
  return {connect_to_store(*server, wait_options.timeout),
          {.member = {.host = host_name(),
                      .address = configured.value_or(*local).host(),
                      .process = getpid(),
                      .ipc_namespace = namespace_id("ipc"),
                      .network_namespace = namespace_id("net")},
           .store_address = server->host(),
           .nonce = random_hex()}};
}

bool is_loopback(const std::string& address) {
  const std::optional<Address> found = Address::resolve(address);
  return found && found->is_loopback();
}

// Builds the table of members by rank. A member with a loopback address runs on the store's host,
// so it is given the address at which remote workers reached the store.
std::map<int64_t, Member> make_member_table(const RankClaim& controller,
                                            const std::vector<Json>& claims) {
  std::map<int64_t, Member> table = {{controller_rank, controller.member}};
  std::string store_address = "127.0.0.1";
  for (const RankClaim claim : claims) {
    table.emplace(std::ssize(table) - 1, claim.member);
    if (!is_loopback(claim.store_address)) store_address = claim.store_address;
  }
  for (auto& [rank, member] : table) {
    if (is_loopback(member.address)) member.address = store_address;
  }
  return table;
}

// Checks this process's token, version and worker count against the generation's header, and
// returns the generation's store. Throws InputError on a mismatch.
Store open_generation(const Rendezvous& rendezvous, const StorePointer& c10d_store,
                      int64_t generation, const WaitOptions& wait_options) {
  const Store unsalted(c10d_store, generation, rendezvous.token);
  const auto refusal = [&](const auto&... reason) {
    unsalted.add("refused", 1);
    return InputError(concat(describe_job(rendezvous), " refuses process ", getpid(), " on ",
                             host_name(), ": ", reason...));
  };
  JobHeader header;
  try {
    header = unsalted.get("header", wait_options);
  } catch (const BadSignatureError&) {
    throw refusal("it has another token. If it is your job, give all its processes the same ",
                  "ROLLMESH_TOKEN. If not, choose another port.");
  }
  if (header.version != rendezvous.version) {
    throw refusal("it runs ", header.version, ", not ", rendezvous.version, ". Install the same.");
  }
  if (header.workers != rendezvous.workers) {
    throw refusal("it has ", header.workers, " workers, not ", rendezvous.workers, ".");
  }
  return {c10d_store, generation, rendezvous.token + header.salt};
}

// Claims the first free rank of `request.ranks`, or else a replacement's rank for one of them.
// Throws InputError if there is neither.
int64_t claim_rank(const Rendezvous& rendezvous, const JoinRequest& request, const Store& store,
                   const RankClaim& claim, const WaitOptions& wait_options) {
  std::vector<std::string> holders;
  for (const int64_t rank : request.ranks) {
    if (rank < 0 || rank >= rendezvous.workers) {
      throw InputError(concat(describe_job(rendezvous), " has no rank ", rank,
                              ". Its ranks are 0 to ", rendezvous.workers - 1, "."));
    }
    const RankClaim holder = store.arrive_if_first("join", rank, claim);
    if (holder.nonce == claim.nonce) return rank;
    holders.push_back(concat("rank ", rank, " is held by process ", holder.member.process, " on ",
                             holder.member.host));
  }
  // A new process for the newest generation replaces nobody: its launcher restarts the whole job.
  if (request.predecessors > 0 || (request.generation > 0 && allows_replacements(store))) {
    // The controller notices a lost host only after the timeout.
    const WaitOptions patience = {rendezvous.timeout + Seconds(5), wait_options.check};
    if (const auto rank = take_offer(store, request.ranks, rendezvous.workers, patience))
      return *rank;
    throw InputError(concat(describe_job(rendezvous), " refuses process ", getpid(), " on ",
                            host_name(), ": it has not lost ", format_workers(request.ranks),
                            ". Start one process for each rank."));
  }
  // The ranks may be held by an earlier run of the job. This wait throws SupersededError when a new
  // controller starts, and `join` then tries the new generation.
  if (request.generation == 0) store.wait([] { return false; }, wait_options);
  throw InputError(concat(describe_job(rendezvous), " refuses process ", getpid(), " on ",
                          host_name(), ": ", join(holders), ". Start one process for each rank."));
}

// Publishes where the replacement `rank` runs, and returns the table of members as it sees them. In
// a slot that the job formed without, it takes the place of the absent member.
Json join_as_replacement(const Store& store, int64_t rank, RankClaim claim,
                         const WaitOptions& wait_options) {
  auto table = store.get("table", wait_options).get<std::map<int64_t, Member>>();
  if (is_loopback(claim.member.address)) claim.member.address = table.at(controller_rank).address;
  store.arrive("join", rank, claim);
  Member& original = table.at(rank % (std::ssize(table) - 1));
  if (is_absent(original)) original = claim.member;
  return table;
}

// Returns the member that has `rank`. For a replacement, this reads the store.
Member find_member(const Membership& membership, int64_t rank) {
  if (rank == membership.original_rank(rank)) return membership.members().at(rank);
  return membership.store().values("join", {rank}).front().get<RankClaim>().member;
}

}  // namespace

void join_as_absent(const Rendezvous& rendezvous, const JoinRequest& request) {
  const WaitOptions wait_options = {rendezvous.join_timeout};
  auto [c10d_store, claim] = connect(rendezvous, wait_options);
  claim.member = {.metadata = request.metadata};
  const Store store = open_generation(rendezvous, c10d_store, request.generation, wait_options);
  for (const int64_t rank : request.ranks) store.arrive("join", rank, claim);
}

Membership::Membership(Store store, int64_t rank, const Json& table, Seconds timeout)
    : store_(std::move(store)), rank_(rank), members_(table), timeout_(timeout) {}

Membership Membership::start_as_controller(const Rendezvous& rendezvous, const CancelCheck& check) {
  const WaitOptions wait_options = {rendezvous.join_timeout, check};
  const auto [c10d_store, claim] = connect(rendezvous, wait_options);
  const int64_t generation = Store::begin_generation(*c10d_store);
  const JobHeader header = {random_hex(), rendezvous.workers, rendezvous.version};
  Store(c10d_store, generation, rendezvous.token).set("header", header);

  const Store store(c10d_store, generation, rendezvous.token + header.salt);
  const std::vector<int64_t> ranks = list_ranks(rendezvous.workers);
  try {
    store.await_arrivals("join", ranks, wait_options);
  } catch (const WorkerError& error) {
    const int64_t refused = store.add("refused", 0);
    throw WorkerError(concat(
        error.what(), refused > 0 ? " Some that tried had another token, version or size." : "",
        " See their output. If they are only slow, raise cluster.join_timeout."));
  }
  const Json table = make_member_table(claim, store.values("join", ranks));
  store.set("table", table);
  return {store, controller_rank, table, rendezvous.timeout};
}

Membership Membership::join(const Rendezvous& rendezvous, const JoinRequest& request,
                            const CancelCheck& check) {
  const WaitOptions wait_options = {rendezvous.join_timeout, check};
  // A replacement's job is either running or over, so it does not wait long for the store.
  auto [c10d_store, claim] = connect(
      rendezvous, {request.predecessors > 0 ? rendezvous.timeout : rendezvous.join_timeout, check});
  claim.member.metadata = request.metadata;
  while (true) {
    const int64_t generation = request.generation > 0
                                   ? request.generation
                                   : std::max<int64_t>(1, Store::newest_generation(*c10d_store));
    try {
      const Store store = open_generation(rendezvous, c10d_store, generation, wait_options);
      const int64_t rank = claim_rank(rendezvous, request, store, claim, wait_options);
      if (rank >= rendezvous.workers) {
        return {store, rank, join_as_replacement(store, rank, claim, wait_options),
                rendezvous.timeout};
      }
      store.await_arrivals("join", list_ranks(rendezvous.workers), wait_options);
      return {store, rank, store.get("table", wait_options), rendezvous.timeout};
    } catch (const SupersededError&) {
      if (request.generation > 0) throw;
    } catch (const c10::DistError&) {
      throw WorkerError(describe_job(rendezvous) +
                        " ended before all had joined. See rank 0's output.");
    }
  }
}

std::vector<int64_t> Membership::workers() const { return list_ranks(std::ssize(members_) - 1); }

int64_t Membership::original_rank(int64_t rank) const {
  return rank == controller_rank ? rank : rank % (std::ssize(members_) - 1);
}

std::string Membership::name(int64_t rank) const {
  const int64_t original = original_rank(rank);
  // A worker names a peer when their connection breaks, and may be cut off from the store by then.
  if (rank != original && rank_ != controller_rank) {
    return concat(format_workers({original}), " (replacement ", rank / (std::ssize(members_) - 1),
                  ")");
  }
  const Member member = find_member(*this, rank);
  return concat(rank == controller_rank ? "the controller" : format_workers({original}),
                " (process ", member.process, " on ", member.host, ")");
}

Address Membership::address(int64_t rank, int port) const {
  const std::optional<Address> address = Address::resolve(find_member(*this, rank).address, port);
  if (!address) throw WorkerError(name(rank) + " has no address that this host can use.");
  return *address;
}

void Membership::barrier(const std::string& name, const std::vector<int64_t>& ranks) const {
  store_.arrive(name, rank_);
  store_.await_arrivals(name, ranks, {timeout_});
}

std::map<int64_t, Json> Membership::all_gather(const std::string& name, const Json& value,
                                               const CancelCheck& check) const {
  std::vector<int64_t> ranks = workers();
  std::erase_if(ranks, [&](int64_t rank) { return is_absent(members_.at(rank)); });
  ranks.push_back(controller_rank);
  store_.arrive(name, rank_, value);
  store_.await_arrivals(name, ranks, {timeout_, check});
  // One member reads all the keys and republishes them under one key, so the number of reads from
  // the store is linear in the number of members.
  const auto read_all = [&] {
    const std::vector<Json> values = store_.values(name, ranks);
    std::map<int64_t, Json> by_rank;
    for (std::size_t index = 0; index < ranks.size(); ++index)
      by_rank[ranks[index]] = values.at(index);
    return Json(by_rank);
  };
  return store_.compute_once(name, read_all, {timeout_, check}).get<std::map<int64_t, Json>>();
}

}  // namespace rollmesh::cluster
