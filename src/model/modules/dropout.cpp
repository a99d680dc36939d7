#include "model/modules/dropout.h"

#include <cmath>

#include "base/random.h"

namespace rollmesh::model {
namespace {

// Maps [0, 1) to the range of int32, in order.
std::int32_t to_int32(double share) {
  return static_cast<std::int32_t>(std::floor(std::ldexp(share - 0.5, 32)));
}

}  // namespace

std::int32_t make_dropout_key(std::initializer_list<int64_t> counters) {
  return static_cast<std::int32_t>(static_cast<std::uint32_t>(to_int32(uniform(counters))) | 1U);
}

Dropout::Dropout(const kernels::Kernels& kernels, const std::string& module, Range columns,
                 double rate)
    : threshold_(to_int32(rate)), gain_(static_cast<float>(1 / (1 - rate))) {
  int64_t name_key = 0;
  for (const char letter : module) name_key = make_dropout_key({name_key, letter});
  std::vector<std::int32_t> keys;
  for (int64_t column = columns.first; column < columns.end(); ++column)
    keys.push_back(make_dropout_key({name_key, column}));
  column_keys_ = kernels.upload(keys);
}

// This is multiply-shift hashing: the product wraps around, and its high bits are uniform.
Tensor Dropout::apply(const Tensor& x, const Tensor& token_keys) const {
  return x.masked_fill((token_keys.unsqueeze(1) * column_keys_).lt(threshold_), 0);
}

}  // namespace rollmesh::model
