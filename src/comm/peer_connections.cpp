#include "comm/peer_connections.h"

#include <charconv>

#include "cluster/signature.h"
#include "comm/codec.h"

namespace rollmesh::comm {
namespace {

// It says that the sender is alive, or that it has accepted a greeting.
UcxTransport::Packet empty_packet() { return {to_bytes("")}; }

Transports find_transports(const cluster::Membership& membership, bool shares_memory) {
  const cluster::Member& own = membership.members().at(membership.original_rank(membership.rank()));
  Transports transports = {.shares_memory = shares_memory};
  for (const auto& [rank, member] : membership.members()) {
    if (member.network_namespace == own.network_namespace) continue;
    transports.is_one_host = false;
    // UCX takes shared memory within an IPC namespace, but wakes its peer through a socket that
    // only the same network namespace can reach. Containers with `--ipc=host` share the first and
    // not the second.
    if (member.ipc_namespace == own.ipc_namespace) transports.shares_memory = false;
  }
  return transports;
}

}  // namespace

PeerConnections::PeerConnections(const cluster::Membership& membership, const CancelCheck& check,
                                 bool shares_memory)
    : membership_(membership),
      liveness_(membership),
      ucx_(membership.address(membership.rank()),
           std::bind_front(&PeerConnections::find_place, this),
           find_transports(membership, shares_memory)),
      ports_(membership.gather("ports", ucx_.port(), check)) {}

std::string PeerConnections::greeting(int64_t sender, int64_t receiver) const {
  return concat(sender, " ", membership_.store().sign(concat(sender, " greets ", receiver)));
}

bool PeerConnections::send(int64_t receiver, Message message) {
  const std::optional<std::uint32_t> place = message.first_target;
  return send(receiver, encode(std::move(message), ucx_.buffers()), place);
}

Tensor PeerConnections::find_place(UcxTransport::ConnectionId connection, std::size_t place) const {
  const auto sender = senders_.find(connection);
  const auto found = sender == senders_.end() ? places_.end() : places_.find(sender->second);
  if (found == places_.end() || place >= found->second.size()) return {};
  const Tensor& tensor = found->second[place];
  if (!BufferPool::is_packed(tensor)) return {};
  return (tensor.is_contiguous() ? tensor.view(-1) : tensor).view(at::kByte);
}

bool PeerConnections::send(int64_t receiver, UcxTransport::Packet packet,
                           std::optional<std::uint32_t> place) {
  if (lost_.contains(receiver)) return true;
  if (!links_.contains(receiver)) {
    if (!ports_.contains(receiver))
      ports_[receiver] = membership_.store().values("ports", {receiver}).front();
    const auto connection = ucx_.connect(membership_.address(receiver, ports_.at(receiver)));
    links_[receiver] = {connection, std::vector<UcxTransport::Packet>()};
    senders_[connection] = receiver;
    ucx_.send(connection, {to_bytes(greeting(membership_.rank(), receiver))});
  }
  auto& [connection, held] = links_.at(receiver);
  if (!held) return ucx_.send(connection, packet, place);
  held->push_back(std::move(packet));
  return false;
}

void PeerConnections::progress(Mailbox::Reader& reader) {
  while (const std::optional<UcxTransport::Event> event = ucx_.progress()) {
    if (const auto sender = senders_.find(event->connection); sender != senders_.end()) {
      receive(sender->second, *event, reader);
    } else if (!event->packet.empty()) {
      admit(event->connection, event->packet);
    } else {
      ucx_.close(event->connection);
    }
  }
}

void PeerConnections::admit(UcxTransport::ConnectionId connection,
                            const UcxTransport::Packet& packet) {
  const std::string_view text = to_text(packet.front());
  int64_t sender = 0;
  std::from_chars(text.data(), text.data() + text.size(), sender);
  if (!cluster::signatures_match(text, greeting(sender, membership_.rank())) ||
      lost_.contains(sender)) {
    ucx_.close(connection);
    return;
  }
  ucx_.trust(connection);
  senders_[connection] = sender;
  if (membership_.rank() == controller_rank) liveness_.watch(sender);
  links_.try_emplace(sender, Link{connection, std::nullopt});
  ucx_.send(connection, empty_packet());
}

void PeerConnections::receive(int64_t sender, const UcxTransport::Event& event,
                              Mailbox::Reader& reader) {
  if (event.packet.empty()) {
    lose(sender, "has ended, or its connection has broken", reader);
    return;
  }
  liveness_.hear(sender);
  if (auto& [connection, held] = links_.at(sender); held && connection == event.connection) {
    for (const UcxTransport::Packet& packet : *held) ucx_.send(connection, packet);
    held.reset();
  }
  if (event.packet.front().numel() == 0) return;
  try {
    reader.read(sender, decode(event.packet));
  } catch (const std::exception& error) {
    lose(sender, concat("sent a message that makes no sense (", error.what(), ")"), reader);
  }
}

void PeerConnections::beat(Mailbox::Reader& reader) {
  const auto [alive, lost] = liveness_.beat();
  for (const int64_t member : alive) send(member, empty_packet());
  for (const int64_t member : lost) {
    lose(member,
         concat("has not answered for ", membership_.timeout().count(),
                " s: it is frozen or cut off. cluster.timeout sets that limit"),
         reader);
  }
}

void PeerConnections::lose(int64_t member, const std::string& cause, Mailbox::Reader& reader) {
  if (!lost_.insert(member).second) return;
  links_.erase(member);
  std::erase_if(senders_, [&](const auto& entry) {
    if (entry.second == member) ucx_.close(entry.first);
    return entry.second == member;
  });
  reader.lose(member, concat(membership_.name(member), " ", cause, "."));
}

}  // namespace rollmesh::comm
