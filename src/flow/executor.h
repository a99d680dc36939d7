#pragma once

#include <functional>
#include <string>
#include <vector>

#include "flow/task.h"
#include "spec/graph.h"

namespace rollmesh::flow {

struct Node {
  std::string name;
  Task* task = nullptr;
  // Nodes of a lane take turns on one thread, the earliest ready one first. Lane 0 is the caller's.
  int64_t lane = 0;
};

// Runs until every node has ended. The first exception from a task or from `poll` cancels the rest
// and is thrown here; so is a deadlock, with who waits for what. `poll` runs on the caller's thread
// between its firings and several times a second while it is idle.
void execute(const std::vector<Node>& nodes, const std::vector<spec::Edge>& edges,
             const std::function<void()>& poll = {});

}  // namespace rollmesh::flow
