#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/integers.h"

namespace rollmesh::spec {

// The KV cache's unit of allocation, in tokens.
inline constexpr int64_t page_tokens = 16;

// The head holds logits for at most this many tokens at a time.
inline constexpr int64_t head_chunk_tokens = 192;

struct Layout {
  int64_t micro_batch_tokens = 0;
  bool recompute = false;    // training keeps only each layer's input, and runs the layer again
  int64_t cache_tokens = 0;  // the size of generation's KV cache
};

struct Placement {
  std::vector<int64_t> mesh = {0};
  Layout layout;
};

struct Plan {
  std::map<std::string, Placement> calls;  // those that use a model
  int64_t peak_bytes = 0;                  // of tensors, on the fullest worker
};

}  // namespace rollmesh::spec
