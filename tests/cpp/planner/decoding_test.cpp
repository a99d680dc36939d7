#include "planner/decoding.h"

#include <gtest/gtest.h>

namespace rollmesh::planner {
namespace {

TEST(LengthDistributionTest, AMeasuredSpreadDecidesHowLongTheLongestCompletionIs) {
  const auto longest_of_100 = [](double stddev) {
    const LengthDistribution lengths(500, 4000, stddev);
    EXPECT_NEAR(count_decode_steps(lengths, 1), 499, 1);
    return count_decode_steps(lengths, 100);
  };
  EXPECT_LT(longest_of_100(0), 600);
  // These are the expected maxima of 100 log-normal numbers with such a mean and deviation.
  EXPECT_NEAR(longest_of_100(100), 809, 40);
  EXPECT_NEAR(longest_of_100(250), 1495, 75);
}

}  // namespace
}  // namespace rollmesh::planner
