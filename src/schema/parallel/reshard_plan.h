#pragma once

#include <string>
#include <vector>

#include "schema/parallel/flat_layout.h"

// Resharding, as a plain value: which worker copies which patch to whom.
namespace rollmesh::schema {

// The same box, in what the sender keeps and in the receiver's blocks.
struct SliceCopy {
  ParamSlice from;
  ParamSlice to;
};

// All that one worker gives another, or itself. Each parcel is a message.
struct ReshardRoute {
  int64_t sender = 0;
  int64_t receiver = 0;
  std::vector<std::vector<SliceCopy>> messages;
};

// How many parcels of a route may be on their way at a time.
inline constexpr int64_t route_credits = 2;

// Gives each worker of `to` every value of its shard once: from itself if it has it, or else from
// its own host, and among equals from whoever has sent least. `hosts` has an entry per rank.
//
// Parcels are so small that those on their way to a worker hold at most a bucket of values between
// them, and so do those from it. Only a single row may be larger.
std::vector<ReshardRoute> plan_reshard(const ModelSpec& model, const Placement& from,
                                       const Placement& to, const std::vector<std::string>& hosts);

}  // namespace rollmesh::schema
