#include "planner/serving_replica.h"

#include <algorithm>
#include <iomanip>
#include <limits>

#include "base/error.h"
#include "planner/memory_model.h"

namespace rollmesh::planner {
namespace {

// The tokens of cache that the fullest worker has room for. It is negative if the rest does not
// fit.
int64_t find_room(const ServingReplica& replica, const DeviceSpec& device,
                  const schema::CallOptions& layout) {
  const Workload workload = {.prompt_tokens = replica.context, .bfloat16 = replica.bfloat16};
  int64_t least = std::numeric_limits<int32_t>::max();
  for (int64_t place = 0; place < layout.pp * layout.tp; ++place) {
    const int64_t stage = place / layout.tp;
    const schema::Shard shard = schema::find_shard(replica.model, layout, stage, place % layout.tp);
    const auto measure = [&](const schema::ModelSpec& model) {
      return MemoryModel({model, shard, stage}, workload, device, layout);
    };
    const MemoryModel memory = measure(replica.model);
    int64_t left = device.free_bytes - memory.weights() - memory.pass(layout.micro_batch_tokens);
    for (const schema::ModelSpec& adapter : replica.adapters)
      left -= measure(adapter).weights() - memory.weights();
    const int64_t per_token = memory.generate({.cache_tokens = 1}) - memory.generate({});
    least = std::min(least, left < 0 ? -1 : left / std::max<int64_t>(1, per_token));
  }
  return least;
}

}  // namespace

schema::CallOptions fit_replica(const ServingReplica& replica, const DeviceSpec& device) {
  schema::CallOptions layout = replica.layout;
  if (layout.tp > schema::max_tp(replica.model) || layout.pp > replica.model.layers()) {
    throw InputError(concat("tp is ", layout.tp, " and pp is ", layout.pp,
                            ", but this model takes at most tp ", schema::max_tp(replica.model),
                            " and pp ", replica.model.layers(), ". Lower them."));
  }
  // A forward pass is efficient sooner, and a longer one holds up the samples that are being
  // decoded.
  layout.micro_batch_tokens = (device.efficient_tokens / 2) + replica.batch;
  // A prompt and its sample each begin a page.
  const int64_t one = round_up(replica.context, schema::page_tokens) + schema::page_tokens;
  if (replica.cache_tokens.value_or(one) < one) {
    throw InputError(concat("--cache-tokens is too small for a request of ", replica.context,
                            " tokens. Raise it to ", one, ", or lower --max-context."));
  }
  const int64_t room = find_room(replica, device, layout);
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
  layout.cache_tokens = replica.cache_tokens.value_or(std::clamp(share, one, one * replica.batch));
  return layout;
}

}  // namespace rollmesh::planner
