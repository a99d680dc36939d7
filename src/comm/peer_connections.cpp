#include "comm/peer_connections.h"

#include <charconv>

#include "cluster/signature.h"
#include "cluster/vacancies.h"
#include "comm/codec.h"

namespace rollmesh::comm {
namespace {

// A packet with no content, which serves as a heartbeat and as the acceptance of a handshake.
UcxTransport::Packet empty_packet() { return {to_bytes("")}; }

TransportOptions choose_transport_options(const cluster::Membership& membership,
                                          bool shares_memory) {
  const cluster::Member& own = membership.members().at(membership.original_rank(membership.rank()));
  TransportOptions options = {.shares_memory = shares_memory};
  for (const auto& [rank, member] : membership.members()) {
    if (member.network_namespace == own.network_namespace) continue;
    options.is_one_host = false;
    // UCX uses shared memory within an IPC namespace, but wakes the peer through a socket that is
    // reachable only within a network namespace. Containers run with `--ipc=host` share the IPC
    // namespace and not the network namespace, so their wake-ups would be lost.
    if (member.ipc_namespace == own.ipc_namespace) options.shares_memory = false;
  }
  return options;
}

}  // namespace

PeerConnections::PeerConnections(const cluster::Membership& membership, const CancelCheck& check,
                                 bool shares_memory)
    : membership_(membership),
      heartbeats_(membership),
      ucx_(membership.address(membership.rank()),
           std::bind_front(&PeerConnections::find_target, this),
           choose_transport_options(membership, shares_memory)),
      ports_(membership.all_gather("ports", ucx_.port(), check)) {}

// Returns the first packet of a connection: the sender's rank and a signature over both ranks.
std::string PeerConnections::make_handshake(int64_t sender, int64_t receiver) const {
  return concat(sender, " ", membership_.store().sign(concat(sender, " greets ", receiver)));
}

bool PeerConnections::send(int64_t receiver, Message message) {
  const std::optional<std::uint32_t> first_target = message.first_target;
  return send(receiver, encode(std::move(message), ucx_.buffers()), first_target);
}

// Returns a receive target as bytes, or an undefined tensor if it is missing or needs a copy.
Tensor PeerConnections::find_target(UcxTransport::ConnectionId connection,
                                    std::size_t index) const {
  const auto sender = senders_.find(connection);
  const auto found =
      sender == senders_.end() ? receive_targets_.end() : receive_targets_.find(sender->second);
  if (found == receive_targets_.end() || index >= found->second.size()) return {};
  const Tensor& tensor = found->second[index];
  if (!BufferPool::can_transfer_in_place(tensor)) return {};
  return (tensor.is_contiguous() ? tensor.view(-1) : tensor).view(at::kByte);
}

bool PeerConnections::send(int64_t receiver, UcxTransport::Packet packet,
                           std::optional<std::uint32_t> first_target) {
  if (lost_.contains(receiver)) return true;
  if (!links_.contains(receiver)) {
    const auto member = membership_.members().find(receiver);
    if (member != membership_.members().end() && cluster::is_absent(member->second)) return true;
    // A replacement worker publishes its port after the initial all-gather.
    if (!ports_.contains(receiver))
      ports_[receiver] = membership_.store().values("ports", {receiver}).front();
    const auto connection = ucx_.connect(membership_.address(receiver, ports_.at(receiver)));
    links_[receiver] = {connection, std::vector<QueuedPacket>()};
    senders_[connection] = receiver;
    ucx_.send(connection, {to_bytes(make_handshake(membership_.rank(), receiver))});
  }
  auto& [connection, queued] = links_.at(receiver);
  if (!queued) return ucx_.send(connection, packet, first_target);
  queued->push_back({std::move(packet), first_target});
  return false;
}

void PeerConnections::progress(Mailbox::Handler& handler) {
  while (const std::optional<UcxTransport::Event> event = ucx_.progress()) {
    if (const auto sender = senders_.find(event->connection); sender != senders_.end()) {
      receive(sender->second, *event, handler);
    } else if (!event->packet.empty()) {
      authenticate(event->connection, event->packet);
    } else {
      ucx_.close(event->connection);
    }
  }
}

// Checks the first packet of an incoming connection, and closes the connection unless that packet
// is a valid handshake from a member that is not lost.
void PeerConnections::authenticate(UcxTransport::ConnectionId connection,
                                   const UcxTransport::Packet& packet) {
  const std::string_view text = to_text(packet.front());
  int64_t sender = 0;
  std::from_chars(text.data(), text.data() + text.size(), sender);
  if (!cluster::signatures_match(text, make_handshake(sender, membership_.rank())) ||
      lost_.contains(sender)) {
    ucx_.close(connection);
    return;
  }
  ucx_.trust(connection);
  senders_[connection] = sender;
  if (membership_.rank() == controller_rank) heartbeats_.watch(sender);
  links_.try_emplace(sender, Link{connection, std::nullopt});
  ucx_.send(connection, empty_packet());
}

void PeerConnections::receive(int64_t sender, const UcxTransport::Event& event,
                              Mailbox::Handler& handler) {
  if (event.packet.empty()) {
    disconnect(sender, "has ended, or its connection has broken", handler);
    return;
  }
  heartbeats_.mark_alive(sender);
  // Any packet on a connection that this member opened shows that the handshake was accepted.
  if (auto& [connection, queued] = links_.at(sender); queued && connection == event.connection) {
    for (const auto& [packet, first_target] : *queued) ucx_.send(connection, packet, first_target);
    queued.reset();
  }
  if (event.packet.front().numel() == 0) return;
  try {
    handler.on_message(sender, decode(event.packet));
  } catch (const std::exception& error) {
    disconnect(sender, concat("sent a message that makes no sense (", error.what(), ")"), handler);
  }
}

void PeerConnections::send_heartbeats(Mailbox::Handler& handler) {
  const auto [alive, lost] = heartbeats_.tick();
  for (const int64_t member : alive) send(member, empty_packet());
  for (const int64_t member : lost) {
    disconnect(member,
               concat("has not answered for ", membership_.timeout().count(),
                      " s: it is frozen or cut off. cluster.timeout sets that limit"),
               handler);
  }
}

void PeerConnections::disconnect(int64_t member, const std::string& cause,
                                 Mailbox::Handler& handler) {
  if (!lost_.insert(member).second) return;
  links_.erase(member);
  std::erase_if(senders_, [&](const auto& entry) {
    if (entry.second == member) ucx_.close(entry.first);
    return entry.second == member;
  });
  handler.on_member_lost(member, concat(membership_.name(member), " ", cause, "."));
}

}  // namespace rollmesh::comm
