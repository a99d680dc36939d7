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

// A node of a dataflow graph. Edges refer to it by `name`.
struct Node {
  std::string name;
  Task* task = nullptr;
  // The thread that runs the node; lane 0 is the caller's. If several nodes of a lane are ready,
  // the earliest in the graph's list fires. A node whose last firing neither took nor emitted an
  // item goes after the others, so that polling cannot starve them.
  int64_t lane = 0;
};

// Optional hooks with which the caller observes or cancels a running graph.
struct ExecutionHooks {
  // Called on the caller's thread between its firings, and several times a second while that thread
  // is idle. It can cancel the graph by throwing.
  std::function<void()> poll;
  Trace* trace = nullptr;  // receives a span for each firing on the caller's thread
};

// Runs a graph in this process until every node has ended. The first exception from a task or from
// `hooks.poll` cancels the other tasks and is rethrown here. A deadlock throws a std::logic_error
// that lists the waits, and so does a cycle that could never start, before any task fires.
void execute(const std::vector<Node>& nodes, const std::vector<schema::Edge>& edges,
             const ExecutionHooks& hooks = {});

// Runs a graph across the workers of the current command. A node's lane is the rank of its worker,
// and only that worker needs the node's task. A worker may omit edges that touch none of its nodes.
//
// Returns when this worker's nodes have ended. A failure on one worker is also thrown on those that
// still run the graph. Graphs are matched by their order within the command, so the workers that
// share a graph must have run the same number of graphs before it.
void execute(const std::vector<Node>& nodes, const std::vector<schema::Edge>& edges,
             comm::PeerChannel& peer_channel);

}  // namespace rollmesh::dataflow
