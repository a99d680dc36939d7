#include "schema/parallel/flat_layout.h"

#include <gmock/gmock.h>

#include <set>

#include "drawn.h"

namespace rollmesh::schema {
namespace {

using ::testing::ElementsAre;

TEST(PartitionTest, EveryValueHasOneOwnerAndAPlaceOfItsOwn) {
  for (int64_t seed = 0; seed < 200; ++seed) {
    testing::Drawn drawn(seed);
    const ModelSpec model = drawn.model();
    std::set<int64_t> values;
    for (const ParamSlices& patches : list_owned(model, drawn.placement(model, false))) {
      std::set<std::pair<int64_t, int64_t>> places;
      for (const ParamSlice& patch : patches) {
        testing::for_each_value(patch, [&](int64_t value, int64_t offset) {
          ASSERT_TRUE(places.emplace(patch.tensor, offset).second);
          ASSERT_TRUE(patch.is_copy || values.insert(value).second);
        });
      }
    }
    int64_t count = 0;
    for (const ParamSpec& weight : list_params(model)) count += weight.box().size();
    ASSERT_EQ(values.size(), count);
  }
}

constexpr auto large_model = [](int64_t heads, int64_t kv_heads) {
  return ModelSpec{.family = "qwen2",
                   .vocabulary = 152064,
                   .hidden = 3584,
                   .intermediate = 18944,
                   .heads = heads,
                   .kv_heads = kv_heads,
                   .head_size = 128,
                   .windows = std::vector<int64_t>(28),
                   .rope_frequencies = {1}};
};

TEST(ShardTest, W5EveryQueryHeadHasItsKvHead) {
  const auto split = [](const ModelSpec& model, int64_t tp) {
    std::vector<int64_t> sizes;
    for (int64_t index = 0; index < tp; ++index) {
      const Shard shard = find_shard(model, {.tp = tp}, 0, index);
      const int64_t group = model.heads / model.kv_heads;
      EXPECT_EQ(shard.heads.first / group, shard.kv_heads.first);
      EXPECT_EQ(ceil_div(shard.heads.end(), group), shard.kv_heads.end());
      sizes.push_back(shard.heads.size);
    }
    return sizes;
  };
  EXPECT_THAT(split(large_model(28, 4), 8), ElementsAre(4, 3, 4, 3, 4, 3, 4, 3));
  EXPECT_THAT(split(large_model(14, 2), 4), ElementsAre(4, 3, 4, 3));
  EXPECT_THAT(split(large_model(9, 3), 2), ElementsAre(6, 3));
}

TEST(ShardTest, TheHeadCountsAsLayers) {
  std::vector<int64_t> sizes;
  for (int64_t stage = 0; stage < 4; ++stage)
    sizes.push_back(stage_layers(large_model(28, 4), 4, stage).size);
  EXPECT_THAT(sizes, ElementsAre(7, 8, 8, 5));
}

TEST(PlacementTest, KnowsEachWorkersCoordinates) {
  const Placement placement = {.mesh = {11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0},
                               .options = {.dp = 3, .pp = 2, .tp = 2}};
  EXPECT_EQ(placement.coordinate(5, Axis::dp), 1);
  EXPECT_EQ(placement.coordinate(5, Axis::pp), 1);
  EXPECT_EQ(placement.coordinate(5, Axis::tp), 0);
  EXPECT_THAT(placement.group(5, Axis::dp), ElementsAre(9, 5, 1));
  EXPECT_THAT(placement.group(5, Axis::pp), ElementsAre(7, 5));
  EXPECT_THAT(placement.group(5, Axis::tp), ElementsAre(5, 4));
}

}  // namespace
}  // namespace rollmesh::schema
