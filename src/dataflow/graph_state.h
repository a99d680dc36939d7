#pragma once

#include <any>
#include <deque>
#include <map>

#include "dataflow/executor.h"

// The state of a graph that is running, and the rules that say which node may fire.
namespace rollmesh::dataflow {

struct NodeState;

struct Channel {
  const schema::Edge* edge;
  NodeState* from;
  NodeState* to;
  // If `to` is on another worker, an empty item stands in for each that it has not yet taken.
  std::deque<std::any> items;

  [[nodiscard]] bool has_item() const;
  [[nodiscard]] bool has_room() const;
};

struct NodeState {
  const Node* node = nullptr;
  std::map<std::string, std::vector<Channel*>, std::less<>> inputs;  // by item
  std::vector<Channel*> outputs;
  bool is_here = true;
  bool firing = false;
  bool ended = false;
  int64_t stalled = 0;  // when its last firing was, if that neither took nor emitted anything

  [[nodiscard]] bool is_ready() const;
  // An input has run dry, or it is a source that nobody is left to receive from.
  [[nodiscard]] bool is_exhausted() const;
};

class GraphState {
 public:
  // Throws std::logic_error for a graph that could never begin.
  GraphState(const std::vector<Node>& nodes, const std::vector<schema::Edge>& edges);
  GraphState(const GraphState&) = delete;
  GraphState& operator=(const GraphState&) = delete;

  std::deque<NodeState>& vertices() { return vertices_; }
  std::deque<Channel>& channels() { return channels_; }
  NodeState& find(const std::string& name);

  // Who here waits for what.
  [[nodiscard]] std::string describe_waits() const;

 private:
  void check_cycles() const;

  std::deque<NodeState> vertices_;
  std::deque<Channel> channels_;
  std::map<std::string, NodeState*> by_name_;
};

}  // namespace rollmesh::dataflow
