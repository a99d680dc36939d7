#pragma once

#include <algorithm>

#include "comm/collectives.h"
#include "flow/executor.h"

namespace rollmesh::model {

// The workers that one worker computes a model with. As it stands, it is alone.
struct Team {
  comm::Exchange* exchange = nullptr;
  comm::Collectives dp;
  comm::Collectives tp;
  std::vector<int64_t> stages = {0};  // the ranks along pp
  int64_t stage = 0;
  std::vector<int64_t> tps = {};  // as in its placement

  [[nodiscard]] int64_t pp() const { return std::ssize(stages); }
  [[nodiscard]] bool is_last() const { return stage == pp() - 1; }

  // All the workers of a stage ask together, and get the same answer.
  [[nodiscard]] bool is_cancelled() const {
    const std::vector<Json> votes = tp.gather(exchange != nullptr && exchange->is_cancelled());
    return std::ranges::count(votes, Json(true)) > 0;
  }

  // Runs a graph whose lanes are among `stages`. Each worker along tp has one of its own, and they
  // meet in collectives. So the order in which a worker's nodes fire must not depend on timing.
  void run(const std::vector<flow::Node>& nodes, const std::vector<spec::Edge>& edges) const {
    if (exchange != nullptr) {
      flow::execute(nodes, edges, *exchange);
    } else {
      flow::execute(nodes, edges);
    }
  }
};

}  // namespace rollmesh::model
