#pragma once

#include <map>
#include <string>

#include "kernels/kernels.h"

namespace rollmesh::model {

// How many tokens each expert got, by the module of its layer's experts.
using ExpertCounts = std::map<std::string, std::vector<int64_t>>;

// Counts the tokens that a shard's routers send to each expert, without waiting for the device.
class ExpertLoad {
 public:
  void add(const std::string& module, const kernels::ExpertGroups& groups) {
    kernels::Tensor& sum = start_sums_[module];
    sum = sum.defined() ? sum + groups.starts : groups.starts.to(at::kLong);
  }

  // Returns the counts since the last call.
  ExpertCounts take() {
    ExpertCounts counts;
    for (const auto& [module, sum] : std::exchange(start_sums_, {}))
      counts[module] = kernels::download<int64_t>(sum.diff());
    return counts;
  }

 private:
  std::map<std::string, kernels::Tensor> start_sums_;  // the sums of `ExpertGroups::starts`
};

}  // namespace rollmesh::model
