#include "schema/sampling_mask.h"

#include <gtest/gtest.h>

#include <array>

#include "base/random.h"

namespace rollmesh::schema {
namespace {

TEST(SamplingMaskTest, RoundTripsSparseAndDenseMasks) {
  for (const double density : {0.0, 0.01, 0.5, 1.0}) {
    std::array<bool, 1001> kept{};
    for (int id = 0; id < 1001; ++id) kept.at(id) = uniform({id}) < density;
    std::array<bool, 1001> marked{};
    SamplingMask(kept).set_kept(marked);
    EXPECT_EQ(marked, kept);
  }
}

}  // namespace
}  // namespace rollmesh::schema
