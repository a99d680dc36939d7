#pragma once

#include <any>
#include <deque>
#include <map>

#include "dataflow/executor.h"

// The state of a running graph, and the rules that decide when a node may fire and when it ends.
namespace rollmesh::dataflow {

struct NodeState;

// The queue of items on one edge. Each queued item uses one of the edge's credits.
struct Channel {
  const schema::Edge* edge;
  NodeState* from;
  NodeState* to;
  // If `to` is on another worker, this holds an empty placeholder for each item that was sent but
  // not yet consumed, so that the queue's size still counts the credits in use.
  std::deque<std::any> items;

  // Returns whether the consumer may take an item now, allowing for `Edge::waits_until_full`.
  [[nodiscard]] bool has_item() const;
  // Returns whether the producer may emit: a credit is free, or the consumer has ended.
  [[nodiscard]] bool has_room() const;
};

struct NodeState {
  const Node* node = nullptr;
  std::map<std::string, std::vector<Channel*>, std::less<>> inputs;  // by item name
  std::vector<Channel*> outputs;
  bool is_local = true;  // false if the node runs on another worker
  bool firing = false;
  bool ended = false;
  // The sequence number of the node's last firing if that firing neither took nor emitted an item,
  // and otherwise 0. The ready node with the lowest value fires first.
  int64_t last_idle_firing = 0;

  // Returns whether the node is local, has an item on every input and has room on every output.
  [[nodiscard]] bool is_ready() const;
  // Returns whether the node should end. That is so if one of its inputs is empty and all producers
  // of that input have ended, or if the node is a source whose consumers have all ended.
  [[nodiscard]] bool is_exhausted() const;
};

// The states of all nodes and edges of one run. It points into the constructor's arguments.
class GraphState {
 public:
  // Throws std::logic_error if an edge names an unknown node, or if a cycle could never start.
  GraphState(const std::vector<Node>& nodes, const std::vector<schema::Edge>& edges);
  GraphState(const GraphState&) = delete;
  GraphState& operator=(const GraphState&) = delete;

  std::deque<NodeState>& nodes() { return nodes_; }
  std::deque<Channel>& channels() { return channels_; }
  NodeState& find(const std::string& name);

  // Lists what each local node is waiting for, for the message of a deadlock or a timeout.
  [[nodiscard]] std::string describe_waits() const;

 private:
  void check_cycles() const;

  std::deque<NodeState> nodes_;
  std::deque<Channel> channels_;
  std::map<std::string, NodeState*> by_name_;
};

}  // namespace rollmesh::dataflow
