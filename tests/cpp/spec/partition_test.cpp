#include "spec/partition.h"

#include <gmock/gmock.h>

#include "base/random.h"
#include "spec/plan.h"

namespace rollmesh::spec {
namespace {

using ::testing::ElementsAre;

Model draw_model(int64_t seed) {
  const auto size = [&](int64_t index, int64_t most) {
    return 1 + static_cast<int64_t>(uniform({seed, index}) * static_cast<double>(most));
  };
  return {.family = "llama",
          .vocabulary = size(0, 60000),
          .hidden = size(1, 900),
          .intermediate = size(2, 9000),
          .heads = 6,
          .kv_heads = 2,
          .head_size = 2 * size(3, 20),
          .windows = std::vector<int64_t>(size(4, 3)),
          .rope_frequencies = {1},
          .tied = seed % 2 == 0};
}

TEST(PartitionTest, EveryValueHasOneOwner) {
  for (int64_t seed = 0; seed < 200; ++seed) {
    const int64_t replicas = 1 + (seed % 7);
    const Partition partition(draw_model(seed), replicas);
    std::vector<int64_t> ends(partition.blocks().size());
    for (int64_t weight = 0; weight < std::ssize(partition.weights()); ++weight) {
      const Place place = partition.place(weight);
      ASSERT_GE(place.values.first, std::exchange(ends[place.block], place.values.end()));
      std::map<int64_t, int64_t> sizes;
      for (int64_t replica = 0; replica < replicas; ++replica) {
        for (const Partition::Piece& piece : partition.pieces(place, replica)) {
          ASSERT_LE(piece.in_slice.end() * replicas, partition.buckets()[piece.bucket].values.size);
          ASSERT_TRUE(sizes.emplace(piece.in_place.first, piece.in_place.size).second);
        }
      }
      int64_t covered = 0;
      for (const auto& [first, size] : sizes)
        ASSERT_EQ(first, std::exchange(covered, first + size));
      ASSERT_EQ(covered, place.values.size);
    }
  }
}

TEST(PlacementTest, KnowsEachWorkersCoordinates) {
  const Placement placement = {.mesh = {11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0},
                               .layout = {.dp = 3, .pp = 2, .tp = 2}};
  EXPECT_EQ(placement.coordinate(5, Axis::dp), 1);
  EXPECT_EQ(placement.coordinate(5, Axis::pp), 1);
  EXPECT_EQ(placement.coordinate(5, Axis::tp), 0);
  EXPECT_THAT(placement.line(5, Axis::dp), ElementsAre(9, 5, 1));
  EXPECT_THAT(placement.line(5, Axis::pp), ElementsAre(7, 5));
  EXPECT_THAT(placement.line(5, Axis::tp), ElementsAre(5, 4));
}

}  // namespace
}  // namespace rollmesh::spec
