#include "kernels/cuda/varlen.h"

#include <ATen/ops/_flash_attention_forward.h>

namespace rollmesh::kernels::cuda {

std::vector<Varlen> list_varlens(const kernels::Kernels& kernels, std::span<const Segment> segments,
                                 int64_t window, int64_t most_keys) {
  std::vector<Varlen> varlens;
  while (!segments.empty()) {
    Varlen& varlen = varlens.emplace_back(Varlen{.rows = {segments.front().queries.first, 0}});
    std::vector<int64_t> slots;
    std::vector<int32_t> query_ends = {0};
    std::vector<int32_t> key_ends = {0};
    for (; !segments.empty(); segments = segments.subspan(1)) {
      const Segment& segment = segments.front();
      const int64_t queries = segment.queries.size;
      const int64_t keys =
          window > 0 ? std::min(segment.length(), queries + window - 1) : segment.length();
      if (!slots.empty() && std::ssize(slots) + keys > most_keys) break;
      std::ranges::copy(segment.last_slots(keys), std::back_inserter(slots));
      varlen.rows.size += queries;
      varlen.most_queries = std::max(varlen.most_queries, queries);
      varlen.most_keys = std::max(varlen.most_keys, keys);
      query_ends.push_back(static_cast<int32_t>(varlen.rows.size));
      key_ends.push_back(static_cast<int32_t>(slots.size()));
    }
    varlen.slots = kernels.upload(slots);
    varlen.query_ends = kernels.upload(query_ends);
    varlen.key_ends = kernels.upload(key_ends);
  }
  return varlens;
}

Tensor flash_attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                       const Varlen& varlen, int64_t window) {
  const auto reach = [&](int64_t keys) { return window > 0 ? std::optional(keys) : std::nullopt; };
  return std::get<0>(
      at::_flash_attention_forward(queries, keys, values, varlen.query_ends, varlen.key_ends,
                                   varlen.most_queries, varlen.most_keys,
                                   /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false,
                                   /*scale=*/std::nullopt, reach(window - 1), reach(0)));
}

}  // namespace rollmesh::kernels::cuda
