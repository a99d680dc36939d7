#pragma once

#include <functional>
#include <map>

#include "kernels/kernels.h"

namespace rollmesh::kernels::cuda {

// The indices for one call of variable-length flash attention, which covers whole segments. Each
// segment gets its own gathered copy of its keys and values, even of a shared prompt. The backward
// pass adds up the gradients of those copies.
struct VarlenBatch {
  Range rows;           // the queries' rows in the packed input
  Tensor slots;         // the KV cache slots of all segments, concatenated
  Tensor cu_seqlens_q;  // int32: the cumulative numbers of queries, starting with 0
  Tensor cu_seqlens_k;  // int32: the cumulative numbers of keys, starting with 0
  int64_t max_seqlen_q = 0;
  int64_t max_seqlen_k = 0;
};

using VarlenBatchesByWindow = std::map<int64_t, std::vector<VarlenBatch>>;

// Splits the segments into batches that gather at most `max_keys` keys each, except that a longer
// segment gets a batch to itself. Keys outside every query's sliding window are left out.
std::vector<VarlenBatch> make_varlen_batches(const kernels::Kernels& kernels,
                                             std::span<const Segment> segments, int64_t window,
                                             int64_t max_keys = 65536);

// Variable-length causal attention, in which a segment's queries are its last tokens. All three
// tensors are [tokens, heads, size]. The function must be differentiable by autograd.
using FlashAttentionFn =
    std::function<Tensor(const Tensor& queries, const Tensor& keys, const Tensor& values,
                         const VarlenBatch& varlen, int64_t window)>;

// Calls ATen's flash attention, which needs an Ampere or newer GPU.
Tensor flash_attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                       const VarlenBatch& varlen, int64_t window);

}  // namespace rollmesh::kernels::cuda
