#include "kernels/cuda/varlen.h"

#include <ATen/ops/_flash_attention_forward.h>

namespace rollmesh::kernels::cuda {

std::vector<VarlenBatch> make_varlen_batches(const kernels::Kernels& kernels,
                                             std::span<const Segment> segments, int64_t window,
                                             int64_t max_keys) {
  std::vector<VarlenBatch> varlens;
  while (!segments.empty()) {
    VarlenBatch& varlen =
        varlens.emplace_back(VarlenBatch{.rows = {segments.front().queries.first, 0}});
    std::vector<int64_t> slots;
    std::vector<int32_t> cu_seqlens_q = {0};
    std::vector<int32_t> cu_seqlens_k = {0};
    for (; !segments.empty(); segments = segments.subspan(1)) {
      const Segment& segment = segments.front();
      const int64_t queries = segment.queries.size;
      const int64_t keys =
          window > 0 ? std::min(segment.length(), queries + window - 1) : segment.length();
      if (!slots.empty() && std::ssize(slots) + keys > max_keys) break;
      std::ranges::copy(segment.last_slots(keys), std::back_inserter(slots));
      varlen.rows.size += queries;
      varlen.max_seqlen_q = std::max(varlen.max_seqlen_q, queries);
      varlen.max_seqlen_k = std::max(varlen.max_seqlen_k, keys);
      cu_seqlens_q.push_back(static_cast<int32_t>(varlen.rows.size));
      cu_seqlens_k.push_back(static_cast<int32_t>(slots.size()));
    }
    varlen.slots = kernels.upload(slots);
    varlen.cu_seqlens_q = kernels.upload(cu_seqlens_q);
    varlen.cu_seqlens_k = kernels.upload(cu_seqlens_k);
  }
  return varlens;
}

Tensor flash_attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                       const VarlenBatch& varlen, int64_t window) {
  const auto window_size = [&](int64_t keys) {
    return window > 0 ? std::optional(keys) : std::nullopt;
  };
  return std::get<0>(at::_flash_attention_forward(
      queries, keys, values, varlen.cu_seqlens_q, varlen.cu_seqlens_k, varlen.max_seqlen_q,
      varlen.max_seqlen_k,
      /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false,
      /*scale=*/std::nullopt, window_size(window - 1), window_size(0)));
}

}  // namespace rollmesh::kernels::cuda
