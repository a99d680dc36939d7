#pragma once

#include "base/json.h"
#include "generate/generator.h"

// The requests that an HTTP front end sends to a generator, and the reports that it gets back.
//
// A request has `prompt`, `sampling`, `adapter` and `cache_scope`, and may have `images`. A report
// is [sample, token id, log-probability, finish reason or null, top log-probabilities]. The sample
// is `generate::prompt_index` for a token of the prompt.
namespace rollmesh::calls {

// A request that already has `reports` resumes after their tokens.
generate::GenerationRequest read_request(const Json& request, const Json& reports);

Json make_report(const generate::TokenOutput& output);

}  // namespace rollmesh::calls
