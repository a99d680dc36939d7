#include "schema/parallel/reshard_plan.h"

#include <gtest/gtest.h>

#include <set>

#include "random_models.h"

namespace rollmesh::schema {
namespace {

using testing::RandomModels;
using Values = std::map<int64_t, std::set<int64_t>>;  // the parameter elements on each worker

std::vector<std::string> two_hosts() { return {"a", "a", "a", "b", "b", "b", "b", "b"}; }

void add_values(std::set<int64_t>& values, const ParamSlice& slice) {
  testing::for_each_value(
      slice, [&](int64_t value, int64_t) { ASSERT_TRUE(values.insert(value).second); });
}

Values values_of(const ModelSpec& model, const Placement& placement) {
  Values values;
  const std::vector<ParamSlices> resident = list_resident(model, placement);
  for (std::size_t slot = 0; slot < resident.size(); ++slot) {
    for (const ParamSlice& slice : resident[slot])
      add_values(values[placement.mesh.ranks[slot]], slice);
  }
  return values;
}

void expect_none_nearer(const Values& held, const ReshardRoute& route, const ParamSlice& slice) {
  const std::vector<std::string> hosts = two_hosts();
  const auto distance = [&](int64_t worker) {
    return std::pair(worker != route.receiver, hosts[worker] != hosts[route.receiver]);
  };
  for (const auto& [worker, values] : held) {
    if (distance(worker) >= distance(route.sender)) continue;
    testing::for_each_value(slice,
                            [&](int64_t value, int64_t) { ASSERT_FALSE(values.contains(value)); });
  }
}

TEST(ReshardPlanTest, EachWorkerReceivesEachValueOnceFromTheNearestHolder) {
  for (int64_t seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    RandomModels random(seed);
    const ModelSpec model = seed % 2 == 0 ? random.model() : random.uneven_model();
    const Placement from = random.placement(model, true);
    const Placement to = random.placement(model, false);
    const Values held = values_of(model, from);
    Values received;
    for (const ReshardRoute& route : plan_reshard(model, from, to, two_hosts())) {
      for (const auto& message : route.messages) {
        for (const SliceCopy& copy : message) {
          add_values(received[route.receiver], copy.to);
          expect_none_nearer(held, route, copy.from);
        }
      }
    }
    EXPECT_TRUE(received == values_of(model, to)) << seed;
  }
}

TEST(ReshardPlanTest, ALargeModelIsSentInBoundedMessagesFromAllItsReplicas) {
  const ModelSpec model = testing::make_spec("llama", 8,
                                             {{"vocab_size", 128256},
                                              {"hidden_size", 8192},
                                              {"intermediate_size", 28672},
                                              {"num_attention_heads", 64},
                                              {"num_key_value_heads", 8}});
  Placement from = {{std::vector<int64_t>(32), {.dp = 2, .pp = 2, .tp = 8}}};
  std::iota(from.mesh.ranks.begin(), from.mesh.ranks.end(), 0);
  std::map<int64_t, int64_t> in_flight;
  std::set<int64_t> senders;
  for (const ReshardRoute& route :
       plan_reshard(model, from, {{{32, 33, 34}, {.tp = 3}}}, std::vector<std::string>(35))) {
    int64_t largest = 0;
    for (const auto& message : route.messages) {
      int64_t size = 0;
      for (const SliceCopy& copy : message) size += copy.to.rect.size();
      largest = std::max(largest, size);
    }
    for (const int64_t worker : {route.sender, route.receiver}) {
      EXPECT_LE(in_flight[worker] += route_credits * largest, bucket_values);
    }
    senders.insert(route.sender);
  }
  EXPECT_EQ(senders.size(), 32);
}

TEST(ReshardPlanTest, ManyExpertsAreCopiedInOneStripeForEachRank) {
  constexpr int64_t experts = 1024;
  const ModelSpec model = testing::make_spec("mixtral", 1,
                                             {{"vocab_size", 64},
                                              {"hidden_size", 64},
                                              {"intermediate_size", 64},
                                              {"num_attention_heads", 4},
                                              {"num_local_experts", experts},
                                              {"num_experts_per_tok", 2}});
  Placement from = {{std::vector<int64_t>(16), {.dp = 4, .tp = 4}}};
  std::iota(from.mesh.ranks.begin(), from.mesh.ranks.end(), 0);
  int64_t copies = 0;
  for (const ReshardRoute& route :
       plan_reshard(model, from, {{{16}}}, std::vector<std::string>(17))) {
    for (const auto& message : route.messages) copies += std::ssize(message);
  }
  EXPECT_NEAR(copies, experts * 2 * 4, 200);
}

}  // namespace
}  // namespace rollmesh::schema
