#pragma once

#include <set>

#include "comm/peer_channel.h"
#include "dataflow/graph_state.h"

namespace rollmesh::dataflow {

// Carries the edges between this worker's nodes and those of other workers. It sends items,
// returned credits, the ends of nodes and failures as messages. No send blocks, so credits are the
// only backpressure.
class RemoteEdges {
 public:
  // Clears `is_local` on every node of `graph` whose lane is not this worker's rank.
  RemoteEdges(GraphState& graph, comm::PeerChannel& peer_channel);

  // Returns whether any node of the graph runs on another worker.
  [[nodiscard]] bool has_peers() const { return !peers_.empty(); }

  void send_item(const Channel& channel, std::any item);
  // Tells the channel's producer that one item has been consumed.
  void send_credit(const Channel& channel);
  // Tells the workers that share an edge with the node that it has ended.
  void send_end(const NodeState& state);
  // Makes `receive` throw on every other worker of the graph.
  void send_failure(const std::string& text);

  // Waits up to `timeout` for a message, and then applies all received messages to the graph's
  // state. Returns whether there were any. Throws PeerError if another worker reported a failure.
  bool receive(Seconds timeout);

 private:
  enum class Kind { item, empty_item, credit, end, failure };

  void send(int64_t worker, Kind kind, const std::string& name, comm::Message message = {});
  void apply(comm::PeerChannel::PeerMessage received);

  GraphState& graph_;
  comm::PeerChannel& peer_channel_;
  int64_t round_;  // this graph's number within the command, which selects its topic
  std::set<int64_t> peers_;
  std::map<std::string, Channel*> by_name_;
};

}  // namespace rollmesh::dataflow
