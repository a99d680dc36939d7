#pragma once

#include <algorithm>

#include "comm/process_group.h"
#include "dataflow/executor.h"

namespace rollmesh::model {

// The workers that one worker computes a model with. As it stands, it is alone.
struct ParallelContext {
  comm::PeerChannel* channel = nullptr;
  comm::ProcessGroup dp;
  comm::ProcessGroup tp;
  std::vector<int64_t> stages = {0};  // the ranks along pp
  int64_t stage = 0;
  std::vector<int64_t> matched_tp_sizes = {};  // as in its placement

  [[nodiscard]] int64_t pp() const { return std::ssize(stages); }
  [[nodiscard]] bool is_last_stage() const { return stage == pp() - 1; }

  // All the workers of a stage ask together, and get the same answer.
  [[nodiscard]] bool is_cancelled() const {
    const std::vector<Json> votes =
        tp.all_gather_json(channel != nullptr && channel->is_cancelled());
    return std::ranges::count(votes, Json(true)) > 0;
  }

  // Runs a graph whose lanes are among `stages`. Each worker along tp has one of its own, and they
  // meet in collectives. So the order in which a worker's nodes fire must not depend on timing.
  void run(const std::vector<dataflow::Node>& nodes, const std::vector<schema::Edge>& edges) const {
    if (channel != nullptr) {
      dataflow::execute(nodes, edges, *channel);
    } else {
      dataflow::execute(nodes, edges);
    }
  }
};

}  // namespace rollmesh::model
