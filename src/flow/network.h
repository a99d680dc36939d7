#pragma once

#include <any>
#include <deque>
#include <map>

#include "flow/executor.h"

// The state of a graph that is running, and the rules that say which node may fire.
namespace rollmesh::flow {

struct Vertex;

struct Channel {
  const spec::Edge* edge;
  Vertex* from;
  Vertex* to;
  // If `to` is on another worker, an empty item stands in for each that it has not yet taken.
  std::deque<std::any> items;

  [[nodiscard]] bool has_item() const;
  [[nodiscard]] bool has_room() const;
};

struct Vertex {
  const Node* node = nullptr;
  std::map<std::string, std::vector<Channel*>, std::less<>> inputs;  // by item
  std::vector<Channel*> outputs;
  bool is_here = true;
  bool firing = false;
  bool ended = false;
  int64_t stalled = 0;  // when its last firing was, if that neither took nor emitted anything

  [[nodiscard]] bool is_ready() const;
  // An input has run dry, or it is a source that nobody is left to receive from.
  [[nodiscard]] bool is_spent() const;
};

class Network {
 public:
  // Throws std::logic_error for a graph that could never begin.
  Network(const std::vector<Node>& nodes, const std::vector<spec::Edge>& edges);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  std::deque<Vertex>& vertices() { return vertices_; }
  std::deque<Channel>& channels() { return channels_; }
  Vertex& find(const std::string& name);

  // Who here waits for what.
  [[nodiscard]] std::string describe_waits() const;

 private:
  void check_cycles() const;

  std::deque<Vertex> vertices_;
  std::deque<Channel> channels_;
  std::map<std::string, Vertex*> by_name_;
};

}  // namespace rollmesh::flow
