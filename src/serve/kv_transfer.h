#pragma once

#include "control/result_store.h"
#include "model/decoder.h"

// A prompt's keys and values as named tensors: one for each layer and KV head, [2, tokens, size].
// Any layout holds whole ones, so they pass between different tp and pp.
namespace rollmesh::serve {

control::TensorNames name_kv_tensors(const schema::Shard& shard);
// Of all shards together.
int64_t count_kv_bytes(const model::Decoder& decoder, int64_t tokens);

// Copies. Of the workers that share a KV head, only the first has any.
control::StoredResult read_kv(const model::Decoder& decoder, const model::KvCache& cache,
                              const std::vector<Range>& slots);
void write_kv(const model::Decoder& decoder, const model::KvCache& cache,
              const std::vector<Range>& slots, const control::StoredResult& keys);

}  // namespace rollmesh::serve
