#include "schema/parallel/shard.h"

#include <gmock/gmock.h>

#include "models.h"

namespace rollmesh::schema {
namespace {

using ::testing::ElementsAre;

std::vector<int64_t> count_stage_layers(const ModelSpec& model, int64_t pp) {
  std::vector<int64_t> sizes;
  for (const Shard& shard : list_stage_shards(model, pp, {})) sizes.push_back(shard.layers.size);
  return sizes;
}

// The sizes of Qwen2.5-7B.
ModelSpec make_large_model() {
  return testing::make_spec("qwen2", 28,
                            {{"vocab_size", 152064},
                             {"hidden_size", 3584},
                             {"intermediate_size", 18944},
                             {"num_attention_heads", 28},
                             {"num_key_value_heads", 4}});
}

TEST(ShardTest, EveryQueryHeadIsOnARankThatHasItsKvHead) {
  const auto split = [](int64_t heads, int64_t kv_heads, int64_t tp) {
    std::vector<int64_t> sizes;
    for (int64_t rank = 0; rank < tp; ++rank) {
      const Range queries = SplitDim::query_heads(heads, kv_heads, 128).units({rank, tp});
      const Range keys = SplitDim::kv_heads(kv_heads, 128).units({rank, tp});
      EXPECT_EQ(queries.first / (heads / kv_heads), keys.first);
      EXPECT_EQ(ceil_div(queries.end(), heads / kv_heads), keys.end());
      sizes.push_back(queries.size);
    }
    return sizes;
  };
  EXPECT_THAT(split(28, 4, 8), ElementsAre(4, 3, 4, 3, 4, 3, 4, 3));
  EXPECT_THAT(split(14, 2, 4), ElementsAre(4, 3, 4, 3));
  EXPECT_THAT(split(9, 3, 2), ElementsAre(6, 3));
}

TEST(ShardTest, TheLastStageGetsFewerLayersBecauseItHasTheHead) {
  EXPECT_THAT(count_stage_layers(make_large_model(), 4), ElementsAre(7, 8, 8, 5));
}

TEST(ShardTest, StagesAreBalancedByTheCostOfTheirLayers) {
  // Without their MLPs, the first 14 layers cost about an eighth as much.
  const ModelSpec model =
      testing::edit_architecture(make_large_model(), [](Architecture& architecture) {
        for (int64_t layer = 0; layer < 14; ++layer) architecture.layers[layer].blocks.pop_back();
      });
  EXPECT_THAT(count_stage_layers(model, 3), ElementsAre(18, 6, 4));
}

}  // namespace
}  // namespace rollmesh::schema
