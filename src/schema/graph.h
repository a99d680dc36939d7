#pragma once

#include <string>
#include <vector>

#include "base/integers.h"

namespace rollmesh::schema {

struct Call {
  std::string name;
  std::string model;  // empty for a call that needs none, and so runs on the controller
};

// `to` receives what `from` emits under the name `item`. Where several edges bring it items of one
// name, it takes them from whichever has one.
struct Edge {
  std::string from;
  std::string to;
  std::string item;
  int64_t credits = 2;  // how many items may wait on the edge
  int64_t initial_items =
      0;  // how many empty items wait there at the start, which lets a cycle begin
  bool outlives_failure = false;  // an item that waits there when the run fails is still received
  // An item leaves only once the edge is full, or `from` has ended. So the two take strict turns,
  // `credits` items apart, whatever the timing. They must be on one worker.
  bool waits_until_full = false;
};

struct Graph {
  std::vector<Call> calls;  // where several could run on one thread, the earliest does
  std::vector<Edge> edges;
};

}  // namespace rollmesh::schema
