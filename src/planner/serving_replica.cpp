#include "planner/serving_replica.h"

#include <algorithm>
#include <iomanip>
#include <limits>

#include "base/error.h"
#include "planner/memory_model.h"

namespace rollmesh::planner {
namespace {

// The tokens of KV cache that a shard has room for, or -1 if the rest does not fit.
int64_t find_room(const ServingReplica& replica, const DeviceSpec& device,
                  const schema::CallOptions& options, const schema::Shard& shard, int64_t stage) {
  const Workload workload = {.prompt_tokens = replica.context, .bfloat16 = replica.bfloat16};
  const auto measure = [&](const schema::ModelSpec& model) {
    return MemoryModel({model, shard, stage}, workload, device, replica.shape, options);
  };
  const MemoryModel memory = measure(replica.model);
  int64_t left = device.free_bytes - memory.weights() - memory.pass(options.micro_batch_tokens);
  for (const schema::ModelSpec& adapter : replica.adapters)
    left -= measure(adapter).weights() - memory.weights();
  const int64_t per_token = memory.generate({.cache_tokens = 1}) - memory.generate({});
  return left < 0 ? -1 : left / std::max<int64_t>(1, per_token);
}

// The same for the fullest of the replica's workers.
int64_t find_room(const ServingReplica& replica, const DeviceSpec& device,
                  const schema::CallOptions& options) {
  const schema::MeshShape& shape = replica.shape;
  int64_t least = std::numeric_limits<int32_t>::max();
  for (int64_t rank = 0; rank < shape.tp; ++rank) {
    const auto shards = schema::list_stage_shards(replica.model, shape.pp, {rank, shape.tp});
    for (int64_t stage = 0; stage < shape.pp; ++stage)
      least = std::min(least, find_room(replica, device, options, shards[stage], stage));
  }
  return least;
}

}  // namespace

schema::CallOptions fit_replica(const ServingReplica& replica, const DeviceSpec& device) {
  const schema::MeshShape& shape = replica.shape;
  if (shape.tp > schema::max_tp(replica.model) || shape.pp > replica.model.layer_count()) {
    throw InputError(concat("tp is ", shape.tp, " and pp is ", shape.pp,
                            ", but this model takes at most tp ", schema::max_tp(replica.model),
                            " and pp ", replica.model.layer_count(), ". Lower them."));
  }
  // A forward pass reaches full speed on fewer tokens than training does, and a longer pass would
  // delay the requests that are decoding.
  schema::CallOptions options = {.micro_batch_tokens =
                                     (device.efficient_tokens / 2) + replica.batch};
  // One request needs its context and a spare page, since its completion starts on a new page.
  const int64_t one = round_up(replica.context, schema::page_tokens) + schema::page_tokens;
  if (replica.cache_tokens.value_or(one) < one) {
    throw InputError(concat("--cache-tokens is too small for a request of ", replica.context,
                            " tokens. Raise it to ", one, ", or lower --max-context."));
  }
  const int64_t room = find_room(replica, device, options);
  if (const int64_t needed = replica.cache_tokens.value_or(one); room < needed) {
    throw InputError(concat(
        "a worker has ", std::setprecision(3), real(device.free_bytes) / (1U << 30U),
        " GiB free, which ",
        room < 4 * schema::page_tokens
            ? "is too little for the weights. Use --dtype bfloat16, or --tp or --pp over more "
              "devices."
            : concat("leaves a KV cache of ", room, " tokens where ", needed, " are needed. Set ",
                     replica.cache_tokens ? "--cache-tokens " : "--max-context ",
                     room - (2 * schema::page_tokens),
                     ", or use --tp or --pp over more devices.")));
  }
  const auto share = static_cast<int64_t>(real(room) * replica.cache_share);
  options.cache_tokens = replica.cache_tokens.value_or(std::clamp(share, one, one * replica.batch));
  return options;
}

}  // namespace rollmesh::planner
