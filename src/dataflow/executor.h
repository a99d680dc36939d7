#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/trace.h"
#include "dataflow/task.h"
#include "schema/graph.h"

namespace rollmesh::comm {
class PeerChannel;
}

namespace rollmesh::dataflow {

struct Node {
  std::string name;
  Task* task = nullptr;
  // Nodes of a lane take turns on one thread, the earliest ready one first. One that only polled
  // goes last, so it starves no other. Lane 0 is the caller's.
  int64_t lane = 0;
};

struct Monitor {
  // Runs on the caller's thread between its firings, and several times a second while it is idle.
  std::function<void()> poll;
  Trace* trace = nullptr;  // gets a span per firing on the caller's thread
};

// Runs until every node has ended. The first exception from a task or from `poll` cancels the rest
// and is thrown here; so is a deadlock, with who waits for what. A cycle that could never begin
// is refused before anything runs.
void execute(const std::vector<Node>& nodes, const std::vector<schema::Edge>& edges,
             const Monitor& monitor = {});

// The same across the workers of a command. Those that share a graph must have run equally many in
// that command before. A node's lane is its worker's rank, and only that worker needs its task.
// Each may leave out the edges that do not touch its own nodes. It returns when those have ended,
// and a failure anywhere is thrown everywhere.
void execute(const std::vector<Node>& nodes, const std::vector<schema::Edge>& edges,
             comm::PeerChannel& exchange);

}  // namespace rollmesh::dataflow
