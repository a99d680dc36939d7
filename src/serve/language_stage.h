#pragma once

#include "calls/distributed_model.h"
#include "serve/replica_handle.h"

// The stage that serves a language model: prefill and decode together, or one of them if they are
// disaggregated. This file has the controller's side and the worker's side.
//
// A request's metadata is {prompt, adapter, cache_scope, sampling}. With images it also has
// `images`, a list of `schema::ImageSpan`, and `image_files`, which are `calls::ImageFiles`.
// The stage reports each token as
// [sample index, token id, log-probability, finish reason or null, top_logprobs]. A replica
// continues a request after the tokens already reported. That is how a replayed request resumes,
// and how the first tokens, which prefill samples, reach decode.
namespace rollmesh::serve {

struct LanguageStageConfig {
  generate::KvTransferRole kv_role = generate::KvTransferRole::none;
  std::vector<int64_t> banned;  // token ids that are never sampled
  std::string tokenizer;        // the contents of a tokenizer.json
  // The device memory that a worker may fill with KV tensors that wait to be handed over or used.
  // Further ones wait in host memory.
  int64_t transfer_bytes = 0;
  std::string image_encoder = {};  // describes the vision tower, if the server takes images
};

// Sends the tokenizer to the model's workers, and returns the program that serves the model and its
// LoRA adapters. The model's placement options set the batch size and the size of the KV cache.
StageProgram make_language_program(const calls::DistributedModel& model,
                                   const std::vector<const calls::DistributedModel*>& adapters,
                                   const LanguageStageConfig& config);

// The worker's handler for the command that runs the stage.
control::CommandHandlers language_stage_handlers(calls::WorkerState& state);

}  // namespace rollmesh::serve
