#pragma once

#include <set>

#include "comm/peer_channel.h"
#include "dataflow/graph_state.h"

namespace rollmesh::dataflow {

// Carries items, credits, ends and failures over the edges that join two workers. Nothing that it
// sends waits for the receiver, so only credits ever hold a node up.
class RemoteEdges {
 public:
  // Marks the network's nodes that are elsewhere.
  RemoteEdges(GraphState& network, comm::PeerChannel& exchange);

  // Whether any node is elsewhere.
  [[nodiscard]] bool has_peers() const { return !peers_.empty(); }

  void send_item(const Channel& channel, std::any item);
  void send_credit(const Channel& channel);
  void send_end(const NodeState& vertex);
  void send_failure(const std::string& text);

  // Applies all that has come, after waiting at most that long for the first. Returns whether there
  // was any. Throws PeerError for another worker's failure.
  bool receive(Seconds timeout);

 private:
  enum class Kind { item, empty_item, credit, end, failure };

  void send(int64_t worker, Kind kind, const std::string& name, comm::Message message = {});
  void apply(comm::PeerChannel::PeerMessage note);

  GraphState& network_;
  comm::PeerChannel& exchange_;
  int64_t round_;
  std::set<int64_t> peers_;
  std::map<std::string, Channel*> by_name_;
};

}  // namespace rollmesh::dataflow
