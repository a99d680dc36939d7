#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>

#include <algorithm>

#include "kernels/reference/differentiate.h"
#include "kernels/reference/kernels.h"

namespace rollmesh::kernels::reference {
namespace {

// Bounds the scores and the gathered keys that exist at a time.
constexpr int64_t block_queries = 256;
constexpr int64_t block_keys = 16384;

// Pieces of segments, each with as many queries, that attend in one padded call. While decoding,
// that is a single query from each of many sequences.
struct Block {
  Range rows;
  std::vector<const Segment*> segments;
  std::vector<int64_t> positions;  // of each row
  int64_t keys = 0;                // of the longest piece
};

std::vector<Block> cut_into_blocks(std::span<const Segment> segments) {
  std::vector<Block> blocks;
  for (const Segment& segment : segments) {
    for (int64_t done = 0; done < segment.queries.size; done += block_queries) {
      const int64_t count = std::min(block_queries, segment.queries.size - done);
      const int64_t position = segment.first_position() + done;
      const auto has_room = [&](const Block& block) {
        const int64_t pieces = std::ssize(block.segments);
        return block.rows.size == pieces * count && block.rows.size + count <= block_queries &&
               (pieces + 1) * std::max(block.keys, position + count) <= block_keys;
      };
      if (blocks.empty() || !has_room(blocks.back())) {
        blocks.emplace_back().rows.first = segment.queries.first + done;
      }
      Block& block = blocks.back();
      block.rows.size += count;
      block.segments.push_back(&segment);
      for (int64_t query = 0; query < count; ++query) block.positions.push_back(position + query);
      block.keys = std::max(block.keys, position + count);
    }
  }
  return blocks;
}

// Short pieces repeat their last slot: the mask hides it, and unlike a free slot it is finite.
std::vector<int64_t> key_slots(const Block& block) {
  std::vector<int64_t> slots;
  for (const Segment* segment : block.segments) {
    const int64_t end = std::ssize(slots) + block.keys;
    for (const Range& run : segment->keys) {
      for (int64_t slot = run.first; slot < run.end(); ++slot) slots.push_back(slot);
    }
    slots.resize(end, int64_t{slots.back()});
  }
  return slots;
}

// Recent GPUs prefer cuDNN's attention, which compiles a graph for each shape that it meets.
class WithoutCudnn {
 public:
  WithoutCudnn() { at::globalContext().setSDPUseCuDNN(false); }
  WithoutCudnn(const WithoutCudnn&) = delete;
  WithoutCudnn& operator=(const WithoutCudnn&) = delete;
  ~WithoutCudnn() { at::globalContext().setSDPUseCuDNN(was_on_); }

 private:
  bool was_on_ = at::globalContext().userEnabledCuDNNSDP();
};

// `inputs` are the block's queries, and its gathered keys and values. The heads that share a KV
// head become more queries of it: with a mask, ATen would otherwise copy the keys for each.
Tensor attend_block(const Block& block, const std::vector<Tensor>& inputs, int64_t window) {
  const int64_t pieces = std::ssize(block.segments);
  const int64_t kv_heads = inputs[1].size(0);
  const int64_t group = inputs[0].size(1) / kv_heads;
  const int64_t size = inputs[0].size(2);
  const Tensor queries = inputs[0]
                             .to(inputs[1].dtype())
                             .reshape({pieces, -1, kv_heads, group, size})
                             .transpose(1, 2)
                             .flatten(2, 3);
  const auto by_piece = [&](const Tensor& x) {
    return x.unflatten(1, {pieces, -1}).transpose(0, 1);
  };
  const Tensor positions = at::tensor(block.positions)
                               .repeat_interleave(group)
                               .to(queries.device(), at::kLong, /*non_blocking=*/true);
  const Tensor age =
      positions.view({pieces, 1, -1, 1}) - at::arange(block.keys, positions.options());
  const Tensor visible = window > 0 ? (age >= 0).logical_and(age < window) : age >= 0;
  const WithoutCudnn without_cudnn;
  return at::scaled_dot_product_attention(queries, by_piece(inputs[1]), by_piece(inputs[2]),
                                          visible)
      .unflatten(2, {-1, group})
      .transpose(1, 2)
      .reshape(inputs[0].sizes());
}

Tensor rows_of(const Tensor& x, const Block& block) {
  return x.narrow(0, block.rows.first, block.rows.size);
}

std::vector<Tensor> gather(const Block& block, const Tensor& slots, const Tensor& queries,
                           const KeyValues& kv) {
  return {rows_of(queries, block), kv.keys.index_select(1, slots),
          kv.values.index_select(1, slots)};
}

}  // namespace

void Kernels::write_kv_cache(const Tensor& x, const Tensor& slots, const Tensor& cache) const {
  cache.index_copy_(1, slots, x.transpose(0, 1).to(cache.dtype()));
}

Tensor Kernels::attention(const Tensor& queries, const KeyValues& kv,
                          std::span<const Segment> segments, int64_t window) const {
  const Tensor y = empty(queries.sizes(), kv.keys.scalar_type());
  for (const Block& block : cut_into_blocks(segments)) {
    const Tensor slots = upload(key_slots(block));
    rows_of(y, block).copy_(attend_block(block, gather(block, slots, queries, kv), window));
  }
  return y;
}

AttentionGrads Kernels::attention_backward(const Tensor& dy, const Tensor& queries,
                                           const KeyValues& kv, std::span<const Segment> segments,
                                           int64_t window) const {
  const auto zeros = [&] { return empty(kv.keys.transpose(0, 1).sizes(), at::kFloat).zero_(); };
  AttentionGrads total = {empty(queries.sizes(), at::kFloat), zeros(), zeros()};
  for (const Block& block : cut_into_blocks(segments)) {
    const Tensor slots = upload(key_slots(block));
    const auto grads =
        differentiate(rows_of(dy, block), gather(block, slots, queries, kv), [&](auto inputs) {
          for (Tensor& input : inputs) input = input.to(kv.keys.dtype());
          return attend_block(block, inputs, window);
        });
    rows_of(total.queries, block).copy_(grads[0]);
    total.keys.index_add_(0, slots, grads[1].transpose(0, 1));
    total.values.index_add_(0, slots, grads[2].transpose(0, 1));
  }
  return total;
}

}  // namespace rollmesh::kernels::reference
