#pragma once

#include "control/results.h"
#include "model/decoder.h"

// A prompt's keys and values as named tensors: one for each layer and KV head, [2, tokens, size].
// Any layout holds whole ones, so they pass between different tp and pp.
namespace rollmesh::serve {

control::Names name_keys(const spec::Shard& shard);
// Of all shards together.
int64_t count_key_bytes(const model::Decoder& decoder, int64_t tokens);

// Copies. Of the workers that share a KV head, only the first has any.
control::Result read_keys(const model::Decoder& decoder, const model::Cache& cache,
                          const std::vector<Range>& slots);
void write_keys(const model::Decoder& decoder, const model::Cache& cache,
                const std::vector<Range>& slots, const control::Result& keys);

}  // namespace rollmesh::serve
