#include "plan/memory.h"

#include <algorithm>

#include "spec/partition.h"

namespace rollmesh::plan {
namespace {

constexpr int64_t float32 = 4;
constexpr int64_t bfloat16 = 2;

// Plain ATen holds copies of its input: sorted logits with their ids and float64 sums, what
// autograd records of an activation, and the scores of up to 256 queries with their gradients.
constexpr int64_t unfused_logit_bytes = 40;
constexpr int64_t unfused_activation_copies = 6;
constexpr int64_t score_rows = int64_t{3} * 256;

int64_t compute_bytes(const Workload& workload) { return workload.bfloat16 ? bfloat16 : float32; }

// The gradient is whole. Moments, and master weights where they are a copy, are sharded.
int64_t training_state(const spec::Model& model, const Workload& workload, int64_t replicas) {
  if (!workload.trains) return 0;
  const int64_t count = spec::count_parameters(model);
  const int64_t sharded = workload.optimizer_moments + (workload.bfloat16 ? 1 : 0);
  return (count + (sharded * divide_up(count, replicas))) * float32;
}

int64_t layer_bytes(const spec::Model& model) {
  return spec::Partition(model, 1).blocks().front().size * float32;
}

// Mirrors model::Layer::Saved.
int64_t saved_floats(const spec::Model& model) {
  return (2 * model.hidden) + (2 * model.query_width()) + (2 * model.kv_width()) +
         model.mlp_in_width() + (model.head_norms || !model.has_rope() ? model.qkv_width() : 0);
}

}  // namespace

Memory::Memory(const spec::Model& model, const Workload& workload, const Device& device,
               int64_t replicas)
    : layers_(model.layers()),
      values_(spec::count_parameters(model) * compute_bytes(workload)),
      training_state_(training_state(model, workload, replicas)),
      shardable_((std::max<int64_t>(0, layers_ - 2) - divide_up(layers_, replicas)) *
                 layer_bytes(model)),
      reduction_(replicas == 1 ? 0
                               : 3 * std::max(layer_bytes(model),
                                              std::min(values_, spec::bucket_values * float32))),
      attention_(score_rows * model.heads * workload.packed_tokens(1) * float32),
      weight_grad_(device.is_fused ? 0
                                   : std::max(model.vocabulary, model.mlp_in_width()) *
                                         model.hidden * compute_bytes(workload)),
      logits_(model.vocabulary * (device.is_fused ? float32 + 1 : unfused_logit_bytes)),
      stream_(model.hidden * float32),
      cache_(model.layers() * 2 * model.kv_width() * compute_bytes(workload)),
      shared_keys_(cache_ + (model.layers() * 2 * model.kv_width() * float32)),
      saved_(saved_floats(model) * float32),
      temporary_((((device.is_fused ? 2 : unfused_activation_copies) * model.mlp_in_width()) +
                  (4 * model.hidden)) *
                 float32) {}

int64_t Memory::policy(bool shard_gradients) const {
  return values_ + training_state_ - (shard_gradients && training_state_ > 0 ? shardable_ : 0);
}

int64_t Memory::pass(int64_t tokens) const {
  return (tokens * (saved_ + temporary_)) + attention_ +
         (std::min(tokens, spec::head_chunk_tokens) * logits_);
}

int64_t Memory::generate(const spec::Layout& layout) const {
  return (layout.cache_tokens * cache_) + pass(layout.micro_batch_tokens);
}

int64_t Memory::score(const spec::Layout& layout) const {
  return (layout.micro_batch_tokens * cache_) + pass(layout.micro_batch_tokens);
}

int64_t Memory::train(const spec::Layout& layout) const {
  const int64_t tape = layers_ * (layout.recompute ? stream_ : saved_);
  return (layout.micro_batch_tokens * (tape + shared_keys_)) + weight_grad_ + reduction_ +
         pass(layout.micro_batch_tokens);
}

}  // namespace rollmesh::plan
