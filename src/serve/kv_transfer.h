#pragma once

#include "control/result_store.h"
#include "generate/scheduler_output.h"
#include "model/model.h"

// A prompt's KV cache as named tensors, for sending from a prefill replica to a decode replica.
// There is one tensor, [keys and values, tokens, head size], for each block and KV head. A
// recurrent block has the prompt's final state in place of its tokens. Every layout holds whole
// heads, so the two replicas may differ in tp and pp.
namespace rollmesh::serve {

// Returns the names of the KV tensors that `shard` holds.
control::TensorNames name_kv_tensors(const schema::ModelSpec& spec, const schema::Shard& shard);
// Returns the bytes of the KV tensors of a prompt of `tokens` tokens, over all shards together.
int64_t count_kv_bytes(const model::Model& model, int64_t tokens);

// Copies the transfer's slots out of the cache, to where `channel` keeps them. If several
// tp ranks hold copies of a KV head, only the first of them returns that head.
control::StoredResult read_kv(const model::Model& model, const model::KvCache& cache,
                              const generate::SchedulerOutput::KvTransfer& transfer,
                              comm::TensorChannel& channel);
// Writes the received tensors of this shard's heads into the transfer's slots.
void write_kv(const model::Model& model, const model::KvCache& cache,
              const generate::SchedulerOutput::KvTransfer& transfer,
              const control::StoredResult& received);

}  // namespace rollmesh::serve
