#pragma once

#include "schema/algorithm_graph.h"

namespace rollmesh::testing {

// Settings for every kind of graph. The online ones cover all combinations of the settings that add
// nodes, apart from resampling with stale samples, which a recipe refuses.
inline std::vector<schema::GraphSettings> list_graph_settings() {
  using schema::GraphKind;
  std::vector<schema::GraphSettings> all = {
      {.kind = GraphKind::offline},
      {.kind = GraphKind::evaluation, .has_turns = true, .reward_models = {"reward"}},
      {.kind = GraphKind::sampling},
      {.kind = GraphKind::scoring}};
  for (unsigned bits = 0; bits < 1U << 7U; ++bits) {
    const auto has = [bits](unsigned bit) { return (bits & (1U << bit)) != 0; };
    for (const auto& [max_staleness, resample] : {std::pair{0, 0}, {0, 1}, {2, 0}}) {
      all.push_back({.has_reference = has(0),
                     .has_critic = has(1),
                     .has_lora = has(2),
                     .has_turns = has(3),
                     .kl_in_reward = has(0) && has(4),
                     .whitens = has(5),
                     .streams = has(6),
                     .max_staleness = max_staleness,
                     .resample = resample,
                     .steps = {1, 3}});
    }
  }
  return all;
}

// The facts under which a graph has the most nodes: every call offloads, reads a copy and is
// inexact.
inline schema::PlanFacts facts_with_most_nodes(const schema::GraphSettings& settings) {
  schema::PlanFacts facts;
  for (const schema::CallSpec& call : schema::describe_graph(settings).calls)
    facts[call.name] = {.offloads = true, .reads_copy = true, .is_exact = false};
  return facts;
}

}  // namespace rollmesh::testing
