#include "schema/parallel/reshard_plan.h"

#include <gtest/gtest.h>

#include <set>

#include "drawn.h"

namespace rollmesh::schema {
namespace {

using testing::Drawn;
using Values = std::map<int64_t, std::set<int64_t>>;  // by worker

std::vector<std::string> two_hosts() { return {"a", "a", "a", "b", "b", "b", "b", "b"}; }

void add_values(std::set<int64_t>& values, const ParamSlice& patch) {
  testing::for_each_value(
      patch, [&](int64_t value, int64_t) { ASSERT_TRUE(values.insert(value).second); });
}

Values values_of(const ModelSpec& model, const Placement& placement) {
  Values values;
  const std::vector<ParamSlices> kept = list_resident(model, placement);
  for (std::size_t slot = 0; slot < kept.size(); ++slot) {
    for (const ParamSlice& patch : kept[slot]) add_values(values[placement.mesh[slot]], patch);
  }
  return values;
}

void expect_none_nearer(const Values& held, const ReshardRoute& route, const ParamSlice& patch) {
  const std::vector<std::string> hosts = two_hosts();
  const auto distance = [&](int64_t worker) {
    return std::pair(worker != route.receiver, hosts[worker] != hosts[route.receiver]);
  };
  for (const auto& [worker, values] : held) {
    if (distance(worker) >= distance(route.sender)) continue;
    testing::for_each_value(patch,
                            [&](int64_t value, int64_t) { ASSERT_FALSE(values.contains(value)); });
  }
}

TEST(TransfersTest, EachValueGoesOnceToEachThatLacksItFromTheNearest) {
  for (int64_t seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    Drawn drawn(seed);
    const ModelSpec model = drawn.model();
    const Placement from = drawn.placement(model, true);
    const Placement to = drawn.placement(model, false);
    const Values held = values_of(model, from);
    Values received;
    for (const ReshardRoute& route : plan_reshard(model, from, to, two_hosts())) {
      for (const auto& parcel : route.messages) {
        for (const SliceCopy& transfer : parcel) {
          add_values(received[route.receiver], transfer.to);
          expect_none_nearer(held, route, transfer.from);
        }
      }
    }
    EXPECT_TRUE(received == values_of(model, to)) << seed;
  }
}

TEST(TransfersTest, ALargeModelTravelsInBoundedParcelsFromAllItsReplicas) {
  const ModelSpec model = {.family = "llama",
                           .vocabulary = 128256,
                           .hidden = 8192,
                           .intermediate = 28672,
                           .heads = 64,
                           .kv_heads = 8,
                           .head_size = 128,
                           .windows = std::vector<int64_t>(8),
                           .rope_frequencies = {1}};
  Placement from = {std::vector<int64_t>(32), {.dp = 2, .pp = 2, .tp = 8}};
  std::iota(from.mesh.begin(), from.mesh.end(), 0);
  std::map<int64_t, int64_t> on_their_way;
  std::set<int64_t> senders;
  for (const ReshardRoute& route :
       plan_reshard(model, from, {{32, 33, 34}, {.tp = 3}}, std::vector<std::string>(35))) {
    int64_t largest = 0;
    for (const auto& parcel : route.messages) {
      int64_t size = 0;
      for (const SliceCopy& transfer : parcel) size += transfer.to.rect.size();
      largest = std::max(largest, size);
    }
    for (const int64_t worker : {route.sender, route.receiver}) {
      EXPECT_LE(on_their_way[worker] += route_credits * largest, bucket_values);
    }
    senders.insert(route.sender);
  }
  EXPECT_EQ(senders.size(), 32);
}

}  // namespace
}  // namespace rollmesh::schema
