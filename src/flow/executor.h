#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/trace.h"
#include "flow/task.h"
#include "spec/graph.h"

namespace rollmesh::flow {

struct Node {
  std::string name;
  Task* task = nullptr;
  // Nodes of a lane take turns on one thread, the earliest ready one first. Lane 0 is the caller's.
  int64_t lane = 0;
};

struct Monitor {
  // Runs on the caller's thread between its firings, and several times a second while it is idle.
  std::function<void()> poll;
  Trace* trace = nullptr;  // gets a span per firing on the caller's thread
};

// Runs until every node has ended. The first exception from a task or from `poll` cancels the rest
// and is thrown here; so is a deadlock, with who waits for what.
void execute(const std::vector<Node>& nodes, const std::vector<spec::Edge>& edges,
             const Monitor& monitor = {});

}  // namespace rollmesh::flow
