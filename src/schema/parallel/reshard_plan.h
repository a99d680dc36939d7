#pragma once

#include <string>
#include <vector>

#include "schema/parallel/flat_layout.h"

// Plans the copying of a model's weights from one placement to another.
namespace rollmesh::schema {

// One rectangle of a weight, as it lies in the sender's tensors and in the receiver's.
struct SliceCopy {
  ParamSlice from;
  ParamSlice to;
};

// Everything that one worker sends to another, or copies for itself.
struct ReshardRoute {
  int64_t sender = 0;
  int64_t receiver = 0;
  std::vector<std::vector<SliceCopy>> messages;
};

// How many messages of a route may be in flight at a time.
inline constexpr int64_t route_credits = 2;

// Gives each worker of `to` every value of its shard exactly once. A worker takes a value from
// itself if it can, then from its own host, and among equals from the worker that has sent least.
// `hosts` has an entry for each rank.
//
// The messages in flight to or from any worker hold at most `bucket_values` values in all, unless a
// single row is larger.
std::vector<ReshardRoute> plan_reshard(const ModelSpec& model, const Placement& from,
                                       const Placement& to, const std::vector<std::string>& hosts);

}  // namespace rollmesh::schema
