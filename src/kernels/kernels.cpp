#include "kernels/kernels.h"

#include <ATen/ops/empty.h>

#include "kernels/copy.h"
#include "kernels/row_blocks.h"

namespace rollmesh::kernels {
namespace {

Tensor scale_queries(const Tensor& queries, const HeadTransform& transform) {
  return transform.query_scale == 1 ? queries : queries * transform.query_scale;
}

}  // namespace

Tensor offset_weight(const Tensor& weight, NormOptions options) {
  return options.weight_offset == 0 ? weight : weight + options.weight_offset;
}

ProjectedHeads HeadTransform::split(const Tensor& projected) const {
  const auto view = [&](int64_t first, int64_t count, int64_t width) {
    return projected.narrow(1, first, count * width).unflatten(1, {count, width});
  };
  const int64_t stride = has_gates ? 2 * size : size;
  const Tensor queries = view(0, heads, stride);
  return {.queries = queries.narrow(2, 0, size),
          .gates = has_gates ? queries.narrow(2, size, size) : Tensor(),
          .keys = view(heads * stride, kv_heads, size),
          .values = view((heads * stride) + (kv_heads * size), kv_heads, size)};
}

Tensor Kernels::fused_linear(const Tensor& x, const WeightAndBias& params,
                             const LinearExtras& extras) const {
  Tensor y = linear(x, params, extras.residual);
  if (extras.lora.rank() > 0) add_low_rank(x, y, {0, x.size(0)}, extras.lora);
  return y;
}

void Kernels::add_adapters(const Tensor& x, const Tensor& y, const AdapterBatch& batch) const {
  for (std::size_t index = 0; index < batch.adapters.size(); ++index) {
    if (const LowRank& lora = batch.adapters[index]; lora.rank() > 0)
      add_low_rank(x, y, batch.rows[index], lora);
  }
}

void Kernels::add_low_rank(const Tensor& x, const Tensor& y, Range rows,
                           const LowRank& lora) const {
  const int64_t rank = lora.rank();
  const Tensor low_rank =
      linear(x.narrow(0, rows.first, rows.size), {{lora.a}}, {}).mul_(lora.scale);
  int64_t first = 0;
  for (int64_t module = 0; module < std::ssize(lora.widths); ++module) {
    const int64_t width = lora.widths[module];
    y.narrow(0, rows.first, rows.size)
        .narrow(1, first, width)
        .add_(linear(low_rank.narrow(1, module * rank, rank), {{lora.b.narrow(0, first, width)}},
                     {}));
    first += width;
  }
}

NormedResidual Kernels::add_norm(const Tensor& x, const NormLayer& layer, const Tensor& residual,
                                 const NormLayer* next) const {
  const Tensor sum = norm(x, layer.params, layer.options).to(at::kFloat).add_(residual);
  return {sum, next != nullptr ? norm(sum, next->params, next->options) : Tensor()};
}

Tensor Kernels::rope_and_cache(const Tensor& projected, const HeadTransform& transform,
                               const Tensor& slots, const KeyValues& kv) const {
  const auto normalize = [&](const Tensor& heads, const NormLayer* layer) {
    return layer != nullptr ? norm(heads, layer->params, layer->options) : heads;
  };
  const auto rotate = [&](const Tensor& heads) {
    return transform.rope.pairs() > 0 ? apply_rope(heads, transform.rope) : heads;
  };
  const ProjectedHeads heads = transform.split(projected);
  const Tensor queries = rotate(normalize(heads.queries, transform.query_norm));
  if (transform.kv_heads > 0) {
    write_kv_cache(rotate(normalize(heads.keys, transform.key_norm)), slots, kv.keys);
    write_kv_cache(normalize(heads.values, transform.value_norm), slots, kv.values);
  }
  return scale_queries(queries, transform);
}

Tensor Kernels::rope_and_cache_backward(const AttentionGrads& grads, const Tensor& projected,
                                        const HeadTransform& transform) const {
  const auto undo_rope = [&](const Tensor& grad) {
    return transform.rope.pairs() > 0 ? apply_rope(grad, transform.rope.inverse()) : grad;
  };
  const Tensor all = empty({grads.queries.size(0), transform.width()}, at::kFloat);
  const auto undo_norm = [&](Tensor ProjectedHeads::* part, Tensor grad, const NormLayer* layer) {
    if (layer != nullptr) {
      grad =
          norm_backward(grad, transform.split(projected).*part, layer->params, layer->options, {});
    }
    for_each_row_block([](const Tensor& to, const Tensor& from) { to.copy_(from); },
                       transform.split(all).*part, grad);
  };
  undo_norm(&ProjectedHeads::queries, undo_rope(scale_queries(grads.queries, transform)),
            transform.query_norm);
  if (transform.kv_heads > 0) {
    undo_norm(&ProjectedHeads::keys, undo_rope(grads.keys), transform.key_norm);
    undo_norm(&ProjectedHeads::values, grads.values, transform.value_norm);
  }
  return all;
}

void Kernels::copy_all(std::span<const Copy> copies) const {
  for (const auto& [to, from] : copies) copy_non_temporal(to, from);
}

void Kernels::add_rows(const Tensor& to, const Tensor& indices, const Tensor& rows) const {
  // On a CPU it is the other way round: `index_put_` adds from several threads.
  if (is_on_host()) {
    to.index_add_(0, indices, rows);
  } else {
    to.index_put_({indices}, rows, /*accumulate=*/true);
  }
}

Tensor Kernels::upload_bytes(std::span<const std::byte> bytes, at::ScalarType dtype) const {
  // A copy from memory that is not pinned may wait for the device.
  const Tensor host = at::empty({static_cast<int64_t>(bytes.size() / at::elementSize(dtype))},
                                at::dtype(dtype).pinned_memory(!is_on_host()));
  std::ranges::copy(bytes, static_cast<std::byte*>(host.data_ptr()));
  return host.to(at::device(device()), /*non_blocking=*/true);
}

}  // namespace rollmesh::kernels
