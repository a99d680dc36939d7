#include "train/packer.h"

#include <gtest/gtest.h>

#include <array>

namespace rollmesh::train {
namespace {

// Returns how many groups each micro-batch gets of seven, which have three tokens each.
std::vector<int64_t> count_groups(Packer packer) {
  const schema::Sample sample = {.tokens = {3, 4}, .mask = {true, true}};
  std::vector<MicroBatch> batches;
  for (int group = 0; group < 7; ++group) {
    std::ranges::move(packer.add({.tokens = {1, 2}}, std::array{&sample}),
                      std::back_inserter(batches));
  }
  std::ranges::move(packer.flush(), std::back_inserter(batches));
  std::vector<int64_t> counts;
  counts.reserve(batches.size());
  for (const MicroBatch& batch : batches) counts.push_back(batch.forward.front()->prompts);
  return counts;
}

TEST(PackerTest, AMicroBatchEndsAtItsLimitOfTokensOrOfGroups) {
  EXPECT_EQ(count_groups({12, 1}), (std::vector<int64_t>{4, 3}));
  EXPECT_EQ(count_groups({12, 1, true, true, /*max_groups=*/3}), (std::vector<int64_t>{3, 3, 1}));
  EXPECT_EQ(count_groups({12, 1, true, true, /*max_groups=*/5}), (std::vector<int64_t>{4, 3}));
}

}  // namespace
}  // namespace rollmesh::train
