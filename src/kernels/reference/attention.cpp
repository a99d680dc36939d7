#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <limits>

#include "kernels/reference/differentiate.h"
#include "kernels/reference/kernels.h"

namespace rollmesh::kernels::reference {
namespace {

// Limits on one call of scaled_dot_product_attention, which bound the memory for its scores and its
// gathered keys.
constexpr int64_t max_batch_queries = 256;
constexpr int64_t max_batch_keys = 16384;

// The batch of one call of scaled_dot_product_attention. Each entry is a piece of a segment. All
// pieces have the same number of queries, and their keys are padded to the same length. While
// decoding, a batch is one query from each of many sequences.
struct SdpaBatch {
  Range rows;  // the queries' rows in the packed input
  std::vector<const Segment*> segments;
  std::vector<int64_t> positions;  // of each query in its sequence
  std::vector<int64_t> last_keys;  // the last position that each query sees
  int64_t keys = 0;                // the number of keys of the longest piece
};

std::vector<SdpaBatch> make_sdpa_batches(std::span<const Segment> segments) {
  std::vector<SdpaBatch> batches;
  for (const Segment& segment : segments) {
    for (int64_t done = 0; done < segment.queries.size; done += max_batch_queries) {
      const int64_t count = std::min(max_batch_queries, segment.queries.size - done);
      const int64_t position = segment.first_position() + done;
      const int64_t keys = segment.is_bidirectional ? segment.length() : position + count;
      const auto has_room = [&](const SdpaBatch& batch) {
        const int64_t pieces = std::ssize(batch.segments);
        return batch.rows.size == pieces * count && batch.rows.size + count <= max_batch_queries &&
               (pieces + 1) * std::max(batch.keys, keys) <= max_batch_keys;
      };
      if (batches.empty() || !has_room(batches.back())) {
        batches.emplace_back().rows.first = segment.queries.first + done;
      }
      SdpaBatch& batch = batches.back();
      batch.rows.size += count;
      batch.segments.push_back(&segment);
      for (int64_t query = position; query < position + count; ++query) {
        batch.positions.push_back(query);
        batch.last_keys.push_back(segment.is_bidirectional ? keys - 1 : query);
      }
      batch.keys = std::max(batch.keys, keys);
    }
  }
  return batches;
}

// The KV cache slots of each piece, padded to the same length by repeating the piece's last slot.
// The mask hides the padding. An unused slot would not do, since it could hold NaN.
std::vector<int64_t> key_slots(const SdpaBatch& batch) {
  std::vector<int64_t> slots;
  for (const Segment* segment : batch.segments) {
    const int64_t end = std::ssize(slots) + batch.keys;
    for (const Range& run : segment->keys) {
      for (int64_t slot = run.first; slot < run.end(); ++slot) slots.push_back(slot);
    }
    slots.resize(end, int64_t{slots.back()});
  }
  return slots;
}

// Disables cuDNN's attention while the object lives. ATen prefers that backend on recent GPUs, but
// it compiles a graph for every new shape.
class WithoutCudnn {
 public:
  WithoutCudnn() { at::globalContext().setSDPUseCuDNN(false); }
  WithoutCudnn(const WithoutCudnn&) = delete;
  WithoutCudnn& operator=(const WithoutCudnn&) = delete;
  ~WithoutCudnn() { at::globalContext().setSDPUseCuDNN(was_on_); }

 private:
  bool was_on_ = at::globalContext().userEnabledCuDNNSDP();
};

// Turns the mask [pieces, 1, queries, keys] into an additive one, which has a column for the sinks
// [KV heads, group size] after the keys.
Tensor mask_with_sinks(const Tensor& visible, const Tensor& sinks) {
  const int64_t pieces = visible.size(0);
  const Tensor of_keys = sinks.new_zeros({pieces, sinks.size(0), visible.size(2), visible.size(3)})
                             .masked_fill_(~visible, -std::numeric_limits<float>::infinity());
  const Tensor of_sinks = sinks.repeat({pieces, 1, visible.size(2) / sinks.size(1)});
  return at::cat({of_keys, of_sinks.unsqueeze(3)}, 3);
}

// Computes attention for one batch, where `inputs` are its queries, its gathered keys and values,
// and any sinks. A sink acts as a key and a value of zeros, whose score is in the mask. The query
// heads that share a KV head are passed as extra queries of one head, because with a mask ATen
// would otherwise copy the keys for each query head.
Tensor batch_attention(const SdpaBatch& batch, const std::vector<Tensor>& inputs, int64_t window) {
  const int64_t pieces = std::ssize(batch.segments);
  const int64_t kv_heads = inputs[1].size(0);
  const int64_t group_size = inputs[0].size(1) / kv_heads;
  const int64_t size = inputs[0].size(2);
  const Tensor queries = inputs[0]
                             .to(inputs[1].dtype())
                             .reshape({pieces, -1, kv_heads, group_size, size})
                             .transpose(1, 2)
                             .flatten(2, 3);
  const bool has_sinks = inputs.size() > 3;
  const auto by_piece = [&](const Tensor& x) {
    const Tensor own = x.unflatten(1, {pieces, -1}).transpose(0, 1);
    return has_sinks ? at::constant_pad_nd(own, {0, 0, 0, 1}) : own;
  };
  const auto by_query = [&](const std::vector<int64_t>& values) {
    return at::tensor(values)
        .repeat_interleave(group_size)
        .to(queries.device(), at::kLong, /*non_blocking=*/true)
        .view({pieces, 1, -1, 1});
  };
  const Tensor key_positions = at::arange(batch.keys, queries.options().dtype(at::kLong));
  const Tensor visible = key_positions <= by_query(batch.last_keys);
  if (window > 0) visible.logical_and_(key_positions > by_query(batch.positions) - window);
  const Tensor mask =
      has_sinks ? mask_with_sinks(visible, inputs[3].to(queries.dtype()).view({kv_heads, -1}))
                : visible;
  const WithoutCudnn without_cudnn;
  return at::scaled_dot_product_attention(queries, by_piece(inputs[1]), by_piece(inputs[2]), mask)
      .unflatten(2, {-1, group_size})
      .transpose(1, 2)
      .reshape(inputs[0].sizes());
}

Tensor rows_of(const Tensor& x, const SdpaBatch& batch) {
  return x.narrow(0, batch.rows.first, batch.rows.size);
}

std::vector<Tensor> gather_inputs(const SdpaBatch& batch, const Tensor& slots,
                                  const Tensor& queries, const KeyValues& kv,
                                  const AttentionOptions& options) {
  std::vector inputs = {rows_of(queries, batch), kv.keys.index_select(1, slots),
                        kv.values.index_select(1, slots)};
  if (options.sinks.value.defined()) inputs.push_back(options.sinks.value);
  return inputs;
}

}  // namespace

void Kernels::write_kv_cache(const Tensor& x, const Tensor& slots, const Tensor& cache) const {
  cache.index_copy_(1, slots, x.transpose(0, 1).to(cache.dtype()));
}

Tensor Kernels::attention(const Tensor& queries, const KeyValues& kv,
                          const AttentionMetadata& metadata,
                          const AttentionOptions& options) const {
  const Tensor y = empty(queries.sizes(), kv.keys.scalar_type());
  for (const SdpaBatch& batch : make_sdpa_batches(metadata.segments)) {
    const Tensor slots = upload(key_slots(batch));
    rows_of(y, batch).copy_(
        batch_attention(batch, gather_inputs(batch, slots, queries, kv, options), options.window));
  }
  return y;
}

AttentionGrads Kernels::attention_backward(const Tensor& dy, const Tensor& /*output*/,
                                           const Tensor& queries, const KeyValues& kv,
                                           const AttentionMetadata& metadata,
                                           const AttentionOptions& options) const {
  const auto zeros = [&] { return empty(kv.keys.transpose(0, 1).sizes(), at::kFloat).zero_(); };
  AttentionGrads total = {empty(queries.sizes(), at::kFloat), zeros(), zeros()};
  for (const SdpaBatch& batch : make_sdpa_batches(metadata.segments)) {
    const Tensor slots = upload(key_slots(batch));
    const auto grads = differentiate(
        rows_of(dy, batch), gather_inputs(batch, slots, queries, kv, options), [&](auto inputs) {
          for (Tensor& input : inputs) input = input.to(kv.keys.dtype());
          return batch_attention(batch, inputs, options.window);
        });
    rows_of(total.queries, batch).copy_(grads[0]);
    total.keys.index_add_(0, slots, grads[1].transpose(0, 1));
    total.values.index_add_(0, slots, grads[2].transpose(0, 1));
    if (options.sinks.grad.defined()) options.sinks.grad.add_(grads[3]);
  }
  return total;
}

}  // namespace rollmesh::kernels::reference
