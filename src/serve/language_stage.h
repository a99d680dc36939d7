#pragma once

#include "calls/distributed_model.h"
#include "serve/replica_handle.h"

// Both ends of a language model's stages: the whole model, prefill, or decode.
//
// A request's metadata is {prompt, adapter, cache_scope, sampling}. Each token is reported as
// [sample, id, log-probability, finish or null, alternatives], and a request goes on from its
// reports. That is how prefill's first tokens reach decode too.
namespace rollmesh::serve {

struct LanguageStageConfig {
  generate::KvTransferRole kv_role = generate::KvTransferRole::none;
  std::vector<int64_t> banned;
  std::string tokenizer;  // the text of a tokenizer.json
};

// The placement's layout has the sizes of a pass and of the KV cache.
StageProgram make_language_program(const calls::DistributedModel& model,
                                   const std::vector<const calls::DistributedModel*>& adapters,
                                   const LanguageStageConfig& language);

control::CommandHandlers language_stage_handlers(calls::WorkerState& host);

}  // namespace rollmesh::serve
