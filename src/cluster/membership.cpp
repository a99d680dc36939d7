#include "cluster/membership.h"

#include <array>
#include <climits>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>

namespace rollmesh::cluster {

ROLLMESH_JSON(Member, host, address, process, ipc_namespace, network_namespace, notes)

namespace {

// What a controller announces. It is signed with the bare token, and all else with the salt too,
// so that nothing which was overheard in one job is valid in the next.
struct Header {
  std::string salt;
  int64_t workers = 0;
  std::string version;
};
ROLLMESH_JSON(Header, salt, workers, version)

struct Application {
  Member member;
  std::string store_address;  // as the applicant reached it
  std::string nonce;          // tells two applicants apart
};
ROLLMESH_JSON(Application, member, store_address, nonce)

struct Connection {
  StorePointer store;
  Application application;
};

std::string random_text() {
  std::random_device device;
  return concat(std::hex, device(), device(), device(), device());
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string name_namespace(const std::string& kind) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;  // a kernel without namespaces has one of each
  return boot + std::filesystem::read_symlink("/proc/self/ns/" + kind, ignored).string();
}

std::vector<int64_t> count_ranks(int64_t workers) {
  std::vector<int64_t> ranks(workers);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::string name_job(const Rendezvous& rendezvous) {
  return concat("the job at ", rendezvous.host, ":", rendezvous.port);
}

// A host's own name may resolve to loopback or to nothing, so its address is that of the
// connection.
Connection connect(const Rendezvous& rendezvous, const WaitOptions& patience) {
  std::optional<Address> chosen;
  if (!rendezvous.interface.empty()) chosen = Address::of_interface(rendezvous.interface);
  std::optional<Address> server;
  std::optional<Address> own;
  const auto is_reached = [&] {
    server = Address::resolve(rendezvous.host, rendezvous.port);
    if (!server && rendezvous.host == host_name()) {
      server = Address::resolve("127.0.0.1", rendezvous.port);
    }
    own = server ? route_to(*server) : std::nullopt;
    return own.has_value();
  };
  if (!poll_until(is_reached, patience) || !server || !own) {
    throw WorkerError(concat(name_job(rendezvous), server ? " did not answer" : " did not resolve",
                             " within ", patience.timeout.count(),
                             " s. Check that address, and that rank 0 runs there."));
  }
  return {connect_to_store(*server, patience.timeout),
          {.member = {.host = host_name(),
                      .address = chosen.value_or(*own).host(),
                      .process = getpid(),
                      .ipc_namespace = name_namespace("ipc"),
                      .network_namespace = name_namespace("net")},
           .store_address = server->host(),
           .nonce = random_text()}};
}

// Those who reached the store over loopback are on its host, which the others know by another
// address.
std::map<int64_t, Member> make_table(const Application& controller,
                                     const std::vector<Json>& applications) {
  const auto is_loopback = [](const std::string& address) {
    const std::optional<Address> found = Address::resolve(address);
    return found && found->is_loopback();
  };
  std::map<int64_t, Member> table = {{controller_rank, controller.member}};
  std::string store_address = "127.0.0.1";
  for (const Application application : applications) {
    table.emplace(std::ssize(table) - 1, application.member);
    if (!is_loopback(application.store_address)) store_address = application.store_address;
  }
  for (auto& [rank, member] : table) {
    if (is_loopback(member.address)) member.address = store_address;
  }
  return table;
}

// The generation's store, if this process may join it.
Store enter(const Rendezvous& rendezvous, const StorePointer& shared, int64_t generation,
            const WaitOptions& patience) {
  const Store open(shared, generation, rendezvous.token);
  const auto refusal = [&](const auto&... reason) {
    open.add("refused", 1);
    return InputError(concat(name_job(rendezvous), " refuses process ", getpid(), " on ",
                             host_name(), ": ", reason...));
  };
  Header header;
  try {
    header = open.get("header", patience);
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
  return {shared, generation, rendezvous.token + header.salt};
}

int64_t take_rank(const Rendezvous& rendezvous, const JoinRequest& candidate, const Store& store,
                  const Application& application, const WaitOptions& patience) {
  std::vector<std::string> holders;
  for (const int64_t rank : candidate.ranks) {
    if (rank < 0 || rank >= rendezvous.workers) {
      throw InputError(concat(name_job(rendezvous), " has no rank ", rank, ". Its ranks are 0 to ",
                              rendezvous.workers - 1, "."));
    }
    const Application holder = store.arrive_first("join", rank, application);
    if (holder.nonce == application.nonce) return rank;
    holders.push_back(concat("rank ", rank, " is held by process ", holder.member.process, " on ",
                             holder.member.host));
  }
  if (candidate.generation == 0) store.wait([] { return false; }, patience);
  throw InputError(concat(name_job(rendezvous), " refuses process ", getpid(), " on ", host_name(),
                          ": ", join(holders), ". Start one process for each rank."));
}

}  // namespace

Membership::Membership(Store store, int64_t rank, const Json& table, Seconds timeout)
    : store_(std::move(store)), rank_(rank), members_(table), timeout_(timeout) {}

Membership Membership::start_as_controller(const Rendezvous& rendezvous, const CancelCheck& check) {
  const WaitOptions patience = {rendezvous.join_timeout, check};
  const auto [shared, application] = connect(rendezvous, patience);
  const int64_t generation = Store::begin_generation(*shared);
  const Header header = {random_text(), rendezvous.workers, rendezvous.version};
  Store(shared, generation, rendezvous.token).set("header", header);

  const Store store(shared, generation, rendezvous.token + header.salt);
  const std::vector<int64_t> ranks = count_ranks(rendezvous.workers);
  try {
    store.await("join", ranks, patience);
  } catch (const WorkerError& error) {
    const int64_t refused = store.add("refused", 0);
    throw WorkerError(concat(
        error.what(), refused > 0 ? " Some that tried had another token, version or size." : "",
        " See their output. If they are only slow, raise cluster.join_timeout."));
  }
  const Json table = make_table(application, store.values("join", ranks));
  store.set("table", table);
  return {store, controller_rank, table, rendezvous.timeout};
}

Membership Membership::join(const Rendezvous& rendezvous, const JoinRequest& candidate,
                            const CancelCheck& check) {
  const WaitOptions patience = {rendezvous.join_timeout, check};
  auto [shared, application] = connect(rendezvous, patience);
  application.member.notes = candidate.notes;
  while (true) {
    const int64_t generation = candidate.generation > 0
                                   ? candidate.generation
                                   : std::max<int64_t>(1, Store::newest_generation(*shared));
    try {
      const Store store = enter(rendezvous, shared, generation, patience);
      if (candidate.predecessors > 0) {
        return {store, candidate.ranks.at(0) + (candidate.predecessors * rendezvous.workers),
                store.get("table", patience), rendezvous.timeout};
      }
      const int64_t rank = take_rank(rendezvous, candidate, store, application, patience);
      store.await("join", count_ranks(rendezvous.workers), patience);
      return {store, rank, store.get("table", patience), rendezvous.timeout};
    } catch (const SupersededError&) {
      if (candidate.generation > 0) throw;
    } catch (const c10::DistError&) {
      throw WorkerError(name_job(rendezvous) +
                        " ended before all had joined. See rank 0's output.");
    }
  }
}

std::vector<int64_t> Membership::workers() const { return count_ranks(std::ssize(members_) - 1); }

int64_t Membership::original_rank(int64_t rank) const {
  return rank == controller_rank ? rank : rank % (std::ssize(members_) - 1);
}

std::string Membership::name(int64_t rank) const {
  const Member& member = members_.at(original_rank(rank));
  if (rank != original_rank(rank)) {
    return concat(name_workers({original_rank(rank)}), " (replacement ",
                  rank / (std::ssize(members_) - 1), " on ", member.host, ")");
  }
  return concat(rank == controller_rank ? "the controller" : name_workers({rank}), " (process ",
                member.process, " on ", member.host, ")");
}

Address Membership::address(int64_t rank, int port) const {
  const std::optional<Address> address =
      Address::resolve(members_.at(original_rank(rank)).address, port);
  if (!address) throw WorkerError(name(rank) + " has no address that this host can use.");
  return *address;
}

void Membership::barrier(const std::string& name, const std::vector<int64_t>& ranks) const {
  store_.arrive(name, rank_);
  store_.await(name, ranks, {timeout_});
}

std::map<int64_t, Json> Membership::gather(const std::string& name, const Json& value,
                                           const CancelCheck& check) const {
  std::vector<int64_t> ranks = workers();
  ranks.push_back(controller_rank);
  store_.arrive(name, rank_, value);
  store_.await(name, ranks, {timeout_, check});
  // One member reads every key, and the others read one.
  const Json values =
      store_.once(name, [&] { return Json(store_.values(name, ranks)); }, {timeout_, check});
  std::map<int64_t, Json> by_rank;
  for (std::size_t index = 0; index < ranks.size(); ++index)
    by_rank[ranks[index]] = values.at(index);
  return by_rank;
}

}  // namespace rollmesh::cluster
