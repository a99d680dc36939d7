#pragma once

#include "calls/hosted_model.h"
#include "serve/replica.h"

// Both ends of a language model's stages: the whole model, prefill, or decode.
//
// A request's metadata is {prompt, adapter, cache_scope, sampling}. Each token is reported as
// [sample, id, log-probability, finish or null, alternatives], and a request goes on from its
// reports. That is how prefill's first tokens reach decode too.
namespace rollmesh::serve {

struct Language {
  generate::Handover handover = generate::Handover::none;
  std::vector<int64_t> banned;
  std::string tokenizer;  // the text of a tokenizer.json
};

// The placement's layout has the sizes of a pass and of the KV cache.
Program make_language_program(const calls::HostedModel& model,
                              const std::vector<const calls::HostedModel*>& adapters,
                              const Language& language);

control::Calls language_calls(calls::Host& host);

}  // namespace rollmesh::serve
