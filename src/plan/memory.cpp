#include "plan/memory.h"

#include <algorithm>

#include "spec/weights.h"

namespace rollmesh::plan {
namespace {

constexpr int64_t float32 = 4;
constexpr int64_t bfloat16 = 2;

// The reference kernels hold a few copies of the logits, and of a block of attention scores.
constexpr int64_t softmax_copies = 3;
constexpr int64_t query_block = 256;

int64_t compute_bytes(const Workload& workload) { return workload.bfloat16 ? bfloat16 : float32; }

int64_t bytes_per_weight(const Workload& workload) {
  if (!workload.trains) return compute_bytes(workload);
  const int64_t master_and_gradient = 2 * float32;
  return master_and_gradient + (workload.optimizer_moments * float32) +
         (workload.bfloat16 ? bfloat16 : 0) +
         (workload.has_reference ? compute_bytes(workload) : 0);
}

// Mirrors model::Layer::Saved.
int64_t saved_floats(const spec::Model& model) {
  return (2 * model.hidden) + (2 * model.query_width()) + (2 * model.kv_width()) +
         model.mlp_in_width() + (model.head_norms || !model.has_rope() ? model.qkv_width() : 0);
}

}  // namespace

Memory::Memory(const spec::Model& model, const Workload& workload)
    : layers_(model.layers()),
      resident_(spec::count_parameters(model) * bytes_per_weight(workload)),
      attention_(softmax_copies * query_block * model.heads * workload.packed_tokens(1) * float32),
      logits_(softmax_copies * model.vocabulary * float32),
      stream_(model.hidden * float32),
      cache_(model.layers() * 2 * model.kv_width() * compute_bytes(workload)),
      shared_keys_(cache_ + (model.layers() * 2 * model.kv_width() * float32)),
      saved_(saved_floats(model) * float32),
      temporary_(((2 * model.mlp_in_width()) + (4 * model.hidden)) * float32) {}

int64_t Memory::pass(int64_t tokens) const {
  return (tokens * (saved_ + temporary_)) + attention_ +
         (std::min(tokens, spec::head_chunk_tokens) * logits_);
}

int64_t Memory::generate(const spec::Layout& layout) const {
  return (layout.cache_tokens * cache_) + pass(layout.micro_batch_tokens);
}

int64_t Memory::score(const spec::Layout& layout) const {
  return (layout.micro_batch_tokens * cache_) + pass(layout.micro_batch_tokens);
}

int64_t Memory::train(const spec::Layout& layout) const {
  const int64_t tape = layers_ * (layout.recompute ? stream_ : saved_);
  return (layout.micro_batch_tokens * (tape + shared_keys_)) + pass(layout.micro_batch_tokens);
}

}  // namespace rollmesh::plan
