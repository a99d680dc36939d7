#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/integers.h"

namespace rollmesh::schema {

// The KV cache's unit of allocation, in tokens.
inline constexpr int64_t page_tokens = 16;

// The head holds logits for at most this many tokens at a time.
inline constexpr int64_t head_chunk_tokens = 192;

// Data, pipeline and tensor parallelism. Along the last, neighbours in a mesh work together.
enum class Axis { dp, pp, tp };

struct CallOptions {
  int64_t dp = 1;
  int64_t pp = 1;
  int64_t tp = 1;
  int64_t micro_batch_tokens = 0;
  bool recompute = false;        // training keeps only each layer's input, and runs the layer again
  bool shard_gradients = false;  // a layer's gradient goes to its owners after every pass
  bool shard_weights = false;    // and its weights are gathered for each pass
  bool offload = false;          // what the call holds leaves the device between its turns
  int64_t cache_tokens = 0;      // the size of generation's KV cache
  int64_t reuse_tokens = 0;  // whose activations training takes from a sampler of the same weights
};

struct Placement {
  std::vector<int64_t> mesh = {0};  // the ranks of dp * pp * tp workers
  CallOptions options;
  std::vector<int64_t> matched_tp_sizes =
      {};  // other calls' tp, with which its results must agree to the bit

  [[nodiscard]] bool has(int64_t worker) const;
  // Where a worker of the mesh is along an axis.
  [[nodiscard]] int64_t coordinate(int64_t worker, Axis axis) const;
  // The workers that differ from it along that axis alone, itself included, in order.
  [[nodiscard]] std::vector<int64_t> group(int64_t worker, Axis axis) const;
};

// Whether each worker of `reader` already holds its shard whole as a worker of `holder`.
bool can_share_weights(const Placement& reader, const Placement& holder);

struct Plan {
  std::map<std::string, Placement> calls;  // those that use a model
  int64_t peak_bytes = 0;                  // of tensors, on the fullest worker
};

}  // namespace rollmesh::schema
