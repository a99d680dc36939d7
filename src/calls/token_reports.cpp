#include "calls/token_reports.h"

#include "calls/wire.h"

namespace rollmesh::calls {

generate::GenerationRequest read_request(const Json& request, const Json& reports) {
  const auto sampling = std::make_shared<generate::SamplingParams>(
      request.at("sampling").get<generate::SamplingParams>());
  generate::GenerationRequest result = {
      .group = {.prompt = {.tokens = request.at("prompt")},
                .samples = std::vector<schema::Sample>(sampling->samples)},
      .sampling = sampling,
      .has_ended = std::vector<bool>(sampling->samples),
      .adapter = request.at("adapter"),
      .cache_scope = request.at("cache_scope")};
  if (request.contains("images")) request.at("images").get_to(result.group.prompt.images);
  for (const Json& report : reports) {
    const int64_t index = report.at(0);
    if (index == generate::prompt_index) {
      ++result.scored_prompt_tokens;
      continue;
    }
    schema::Sample& sample = result.group.samples.at(index);
    sample.tokens.push_back(report.at(1));
    sample.mask.push_back(true);
    result.has_ended[index] = !report.at(3).is_null();
  }
  return result;
}

Json make_report(const generate::TokenOutput& output) {
  const char* finish = output.finish == schema::FinishReason::stop ? "stop" : "length";
  return Json::array({output.sample, output.id, output.log_prob,
                      output.finish ? Json(finish) : Json(), output.top_logprobs});
}

}  // namespace rollmesh::calls
