#pragma once

#include "control/result_store.h"
#include "model/model.h"

// A prompt's KV cache as named tensors, for sending from a prefill replica to a decode replica.
// There is one tensor, [keys and values, tokens, head size], for each block and KV head. Every
// layout holds whole heads, so the two replicas may differ in tp and pp.
namespace rollmesh::serve {

// The names of the tensors that a shard holds.
control::TensorNames name_kv_tensors(const schema::ModelSpec& spec, const schema::Shard& shard);
// The size of a prompt's tensors on all shards together.
int64_t count_kv_bytes(const model::Model& model, int64_t tokens);

// Copies those slots out of the cache. Of the ranks that share a KV head, only the first does.
control::StoredResult read_kv(const model::Model& model, const model::KvCache& cache,
                              const std::vector<Range>& slots);
void write_kv(const model::Model& model, const model::KvCache& cache,
              const std::vector<Range>& slots, const control::StoredResult& received);

}  // namespace rollmesh::serve
