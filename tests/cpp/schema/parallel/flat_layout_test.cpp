#include "schema/parallel/flat_layout.h"

#include <gtest/gtest.h>

#include <set>

#include "random_models.h"

namespace rollmesh::schema {
namespace {

TEST(FlatLayoutTest, EveryValueHasOneOwnerAndAPlaceOfItsOwn) {
  for (int64_t seed = 0; seed < 300; ++seed) {
    testing::RandomModels random(seed);
    ModelSpec model = seed % 2 == 0 ? random.model() : random.uneven_model();
    if (seed % 3 == 0) model = with_scalar_head(model);
    if (seed % 5 == 0) model = with_trainable_tokens(with_lora(model, 3, 1), {0, 7}, {});
    std::set<int64_t> values;
    for (const ParamSlices& slices : list_owned(model, random.placement(model, false))) {
      std::set<std::pair<int64_t, int64_t>> places;
      for (const ParamSlice& slice : slices) {
        testing::for_each_value(slice, [&](int64_t value, int64_t offset) {
          ASSERT_TRUE(places.emplace(slice.tensor, offset).second);
          ASSERT_TRUE(slice.is_copy || values.insert(value).second);
        });
      }
    }
    int64_t count = 0;
    for (const ParamSpec& param : list_params(model)) count += param.rect().size();
    ASSERT_EQ(values.size(), count) << seed;
  }
}

}  // namespace
}  // namespace rollmesh::schema
