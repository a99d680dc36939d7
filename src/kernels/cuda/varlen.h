#pragma once

#include <functional>
#include <map>

#include "kernels/kernels.h"

namespace rollmesh::kernels::cuda {

// Whole segments, as one call of flash attention takes them. Each has its own copy of its keys, a
// shared prompt's too, and the gradients of the copies are added up.
struct Varlen {
  Range rows;
  Tensor slots;       // of every segment's keys, end to end
  Tensor query_ends;  // int32, from a 0
  Tensor key_ends;
  int64_t most_queries = 0;
  int64_t most_keys = 0;
};

using Varlens = std::map<int64_t, std::vector<Varlen>>;  // by window

// Keys that no query sees through the window are left out. `most_keys` bounds the copies that one
// call makes, unless a single segment has more.
std::vector<Varlen> list_varlens(const kernels::Kernels& kernels, std::span<const Segment> segments,
                                 int64_t window, int64_t most_keys = 65536);

// Causal attention in which a segment's queries are its last tokens. All three tensors are [tokens,
// heads, size], and autograd can differentiate it.
using Flash = std::function<Tensor(const Tensor& queries, const Tensor& keys, const Tensor& values,
                                   const Varlen& varlen, int64_t window)>;

// ATen's, which needs a GPU from Ampere on.
Tensor flash_attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                       const Varlen& varlen, int64_t window);

}  // namespace rollmesh::kernels::cuda
