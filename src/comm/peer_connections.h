#pragma once

#include <map>
#include <set>

#include "cluster/heartbeat_monitor.h"
#include "comm/mailbox.h"
#include "comm/ucx_transport.h"

namespace rollmesh::comm {

// Messages to and from the other members of a job. It connects on first use, lets in only those
// who prove that they hold the job's token, and keeps up heartbeats. It is for one thread at a
// time.
class PeerConnections {
 public:
  PeerConnections(const cluster::Membership& membership, const CancelCheck& check,
                  bool shares_memory);

  // Returns whether it is done. If not, it needs `progress`.
  bool send(int64_t receiver, Message message);
  void set_receive_targets(ReceiveTargets places) { places_ = std::move(places); }

  // Hands the reader all that has come. Then `descriptor` is readable once there is more.
  void progress(Mailbox::Reader& reader);
  // To be called once per `beat_interval`. It needs `progress` afterwards.
  void beat(Mailbox::Reader& reader);
  void lose(int64_t member, const std::string& cause, Mailbox::Reader& reader);

  [[nodiscard]] Seconds beat_interval() const { return liveness_.interval(); }
  [[nodiscard]] bool is_stalled() const { return ucx_.is_stalled(); }
  [[nodiscard]] int descriptor() const { return ucx_.descriptor(); }
  void wake() { ucx_.wake(); }

 private:
  struct Link {
    UcxTransport::ConnectionId connection;
    // What waits until the other side has accepted our greeting.
    std::optional<std::vector<UcxTransport::Packet>> held;
  };

  bool send(int64_t receiver, UcxTransport::Packet packet, std::optional<std::uint32_t> place = {});
  [[nodiscard]] Tensor find_place(UcxTransport::ConnectionId connection, std::size_t place) const;
  [[nodiscard]] std::string greeting(int64_t sender, int64_t receiver) const;
  void admit(UcxTransport::ConnectionId connection, const UcxTransport::Packet& packet);
  void receive(int64_t sender, const UcxTransport::Event& event, Mailbox::Reader& reader);

  cluster::Membership membership_;
  cluster::HeartbeatMonitor liveness_;
  UcxTransport ucx_;
  std::map<int64_t, Json> ports_;
  std::map<int64_t, Link> links_;  // to send on; two who connect at once have two connections
  std::map<UcxTransport::ConnectionId, int64_t> senders_;
  std::set<int64_t> lost_;
  ReceiveTargets places_;
};

}  // namespace rollmesh::comm
