#include "schema/algorithm_graph.h"

#include <gmock/gmock.h>

#include "schema/graphs.h"

namespace rollmesh::schema {
namespace {

using ::testing::ElementsAre;

std::vector<std::string> list_node_names(const Graph& graph) {
  std::vector<std::string> names;
  for (const GraphNode& node : graph.nodes) names.push_back(node.name);
  return names;
}

std::vector<std::string> list_call_sources(const Graph& graph) {
  std::vector<std::string> names;
  for (const CallSpec& call : graph.calls) names.push_back(call.name + "<" + call.weight_source);
  return names;
}

TEST(AlgorithmGraphTest, PlainGrpoHasNoNodeThatItDoesNotNeed) {
  EXPECT_THAT(list_node_names(describe_graph({})),
              ElementsAre("rows", "generate", "reward", "collect", "advantage", "train", "record"));
}

TEST(AlgorithmGraphTest, APlanThatOffloadsAndCopiesAddsNodesThatMoveWeights) {
  const GraphSettings ppo = {.has_reference = true, .has_critic = true, .kl_in_reward = true};
  EXPECT_THAT(list_node_names(describe_graph(ppo, testing::facts_with_most_nodes(ppo))),
              ElementsAre("rows", "generate", "reward", "release", "prepare", "reference", "values",
                          "collect", "scored", "dismiss", "restore", "old log-probs", "advantage",
                          "train", "record", "offload", "reshard"));
}

TEST(AlgorithmGraphTest, UnderLoraTheReferenceReadsThePolicysWeights) {
  GraphSettings ppo = {.has_reference = true, .has_critic = true, .reward_models = {"reward"}};
  EXPECT_THAT(list_call_sources(describe_graph(ppo)),
              ElementsAre("train<", "generate<train", "reference<", "train_critic<",
                          "values<train_critic", "reward<"));
  ppo.has_lora = true;
  EXPECT_EQ(list_call_sources(describe_graph(ppo)).at(2), "reference<train");
}

TEST(AlgorithmGraphTest, ThePlanDoesNotChangeTheModelCalls) {
  for (const GraphSettings& settings : testing::list_graph_settings()) {
    EXPECT_EQ(list_call_sources(describe_graph(settings, testing::facts_with_most_nodes(settings))),
              list_call_sources(describe_graph(settings)));
  }
}

}  // namespace
}  // namespace rollmesh::schema
