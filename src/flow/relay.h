#pragma once

#include <set>

#include "comm/exchange.h"
#include "flow/network.h"

namespace rollmesh::flow {

// Carries items, credits, ends and failures over the edges that join two workers. Nothing that it
// sends waits for the receiver, so only credits ever hold a node up.
class Relay {
 public:
  // Marks the network's nodes that are elsewhere.
  Relay(Network& network, comm::Exchange& exchange);

  // Whether any node is elsewhere.
  [[nodiscard]] bool has_peers() const { return !peers_.empty(); }

  void send_item(const Channel& channel, std::any item);
  void send_credit(const Channel& channel);
  void send_end(const Vertex& vertex);
  void send_failure(const std::string& text);

  // Applies all that has come, after waiting at most that long for the first. Returns whether there
  // was any. Throws PeerError for another worker's failure.
  bool receive(Seconds timeout);

 private:
  enum class Kind { item, empty_item, credit, end, failure };

  void send(int64_t worker, Kind kind, const std::string& name, comm::Message message = {});
  void apply(comm::Exchange::Note note);

  Network& network_;
  comm::Exchange& exchange_;
  int64_t round_;
  std::set<int64_t> peers_;
  std::map<std::string, Channel*> by_name_;
};

}  // namespace rollmesh::flow
