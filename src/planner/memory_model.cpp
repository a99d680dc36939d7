#include "planner/memory_model.h"

#include <algorithm>
#include <bit>

namespace rollmesh::planner {
namespace {

constexpr int64_t float32 = 4;
constexpr int64_t bfloat16 = 2;

// Plain ATen holds copies of its input: sorted logits with their ids and float64 sums, what
// autograd records of an activation, and the scores of up to 256 queries with their gradients.
constexpr int64_t unfused_logit_bytes = 40;
constexpr int64_t unfused_activation_copies = 6;
constexpr int64_t score_rows = int64_t{3} * 256;

int64_t compute_bytes(const Workload& workload) { return workload.bfloat16 ? bfloat16 : float32; }

// torch rounds every pinned allocation up to a power of two.
int64_t round_pinned(int64_t bytes) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(bytes)));
}

// Mirrors model::Layer::Saved.
int64_t saved_floats(const schema::ModelSpec& model) {
  return (2 * model.hidden) + (2 * model.query_width()) + (2 * model.kv_width()) +
         model.mlp_in_width() + (model.head_norms || !model.has_rope() ? model.qkv_width() : 0);
}

}  // namespace

ShardInventory::ShardInventory(const schema::ModelSpec& model, const schema::Shard& own,
                               int64_t number)
    : shard(own),
      stage(number),
      part(schema::narrow(model, shard)),
      blocks(schema::FlatLayout(model, shard, 1).buffers()) {
  if (model.lora_rank > 0)
    base_blocks = schema::FlatLayout(schema::base_of(model), shard, 1).buffers();
}

MemoryModel::MemoryModel(const ShardInventory& inventory, const Workload& workload,
                         const DeviceSpec& device, const schema::CallOptions& layout)
    : in_flight_(layout.pp - inventory.stage) {
  const auto& [shard, stage, part, blocks, base_blocks] = inventory;
  count_weights(blocks, workload, layout, false);
  count_weights(base_blocks, workload, layout, true);
  if (layout.offload) count_pinned(blocks, workload, layout);
  layers_ = part.layers();
  attention_ = score_rows * part.heads * workload.packed_tokens(1) * float32;
  const int64_t vocabulary = shard.has_head ? part.head_width() : 0;
  if (!device.is_fused) {
    weight_grad_ =
        std::max(vocabulary, part.mlp_in_width()) * part.hidden * compute_bytes(workload);
  }
  // Split logits are packed, received and joined.
  logits_ = vocabulary *
            ((device.is_fused ? float32 + 1 : unfused_logit_bytes) +
             (shard.is_split ? 3 * float32 : 0) + (workload.reads_entropy ? 4 * float32 : 0));
  stream_ = part.hidden * float32;
  cache_ = layers_ * 2 * part.kv_width() * compute_bytes(workload);
  shared_keys_ = cache_ + (layers_ * 2 * part.kv_width() * float32);
  saved_ = saved_floats(part) * float32;
  reused_ = stream_ + (vocabulary * float32) +
            (layers_ * float32 *
             ((2 * part.hidden) + part.qkv_width() + part.query_width() + part.mlp_in_width()));
  // Four of the stream within a layer, the other workers' parts of it, and those between stages.
  const int64_t streams = 4 + (2 * (layout.tp - 1)) + (4 * (layout.pp - 1));
  temporary_ = ((device.is_fused ? 2 : unfused_activation_copies) * part.mlp_in_width() * float32) +
               (streams * stream_);
}

// Mirrors model::Weights and train::Optimizer.
void MemoryModel::count_weights(const std::vector<schema::FlatBuffer>& blocks,
                                const Workload& workload, const schema::CallOptions& layout,
                                bool is_base) {
  for (const schema::FlatBuffer& block : blocks) {
    const int64_t width = block.holds_matrices ? compute_bytes(workload) : float32;
    const int64_t own = block.size / layout.dp;
    const auto values = [&](bool is_sharded) {
      if (!is_sharded || block.layer == schema::no_layer) return block.size;
      return own + (block.layer < 2 ? block.size : 0);
    };
    const int64_t copies = workload.optimizer_moments + (width == float32 ? 0 : 1);
    weights_ += block.size * width;
    trained_ += values(layout.shard_weights) * width;
    if (is_base) {
      base_ += values(layout.shard_weights) * width;
      whole_base_ += block.size * width;
      continue;
    }
    grads_ += values(layout.shard_gradients) * float32;
    trained_ += (values(layout.shard_gradients) + (copies * own)) * float32;
    if (layout.dp == 1) continue;
    const int64_t travelling =
        block.layer == schema::no_layer ? std::min(block.size, schema::bucket_values) : block.size;
    reduction_ = std::max(reduction_, 2 * travelling / layout.dp * float32);
  }
}

// model::Offloader pins one buffer for each tensor of model::Weights and train::Optimizer, but for
// the gradients.
void MemoryModel::count_pinned(const std::vector<schema::FlatBuffer>& blocks,
                               const Workload& workload, const schema::CallOptions& layout) {
  for (const schema::FlatBuffer& block : blocks) {
    if (block.size == 0) continue;
    const int64_t width = block.holds_matrices ? compute_bytes(workload) : float32;
    const int64_t buckets = layout.dp == 1 ? 1 : ceil_div(block.size, schema::bucket_values);
    const auto slices = [&](int64_t bytes_per_value) {
      return buckets * round_pinned(ceil_div(block.size, buckets * layout.dp) * bytes_per_value);
    };
    const int64_t whole = round_pinned(block.size * width);
    const bool is_gathered = layout.shard_weights && block.layer != schema::no_layer;
    const int64_t copies = workload.optimizer_moments + (width == float32 ? 0 : 1);
    pinned_weights_ += whole;
    pinned_trained_ += (is_gathered ? slices(width) + (block.layer < 2 ? whole : 0) : whole) +
                       (copies * slices(float32));
  }
}

int64_t MemoryModel::pass(int64_t tokens) const {
  return (tokens * (saved_ + temporary_)) + attention_ +
         (std::min(tokens, schema::head_chunk_tokens) * logits_);
}

int64_t MemoryModel::generate(const schema::CallOptions& layout) const {
  return (layout.cache_tokens * cache_) + pass(layout.micro_batch_tokens);
}

int64_t MemoryModel::score(const schema::CallOptions& layout) const {
  return (layout.micro_batch_tokens * cache_) + pass(layout.micro_batch_tokens);
}

int64_t MemoryModel::train(const schema::CallOptions& layout) const {
  const int64_t tape = layers_ * (layout.recompute ? stream_ : saved_);
  // The oldest and the newest group in flight have slots for micro-batches that are not.
  const int64_t keys = ((3 * in_flight_) - 2) * shared_keys_;
  return (layout.micro_batch_tokens * ((in_flight_ * tape) + keys)) + weight_grad_ + reduction_ +
         pass(layout.micro_batch_tokens);
}

}  // namespace rollmesh::planner
