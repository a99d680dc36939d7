#pragma once

#include <span>

#include "schema/rollout.h"

// An episode is one attempt at a row, and has one reward. It is a single sample, unless an agent
// has rewritten its history or branched.
namespace rollmesh::schema {

// Divides the `samples` of a group into its episodes.
template <class Samples>
auto list_episodes(Samples& samples) {
  std::vector<decltype(std::span(samples))> episodes;
  for (std::size_t first = 0, end = 0; first < samples.size(); first = end) {
    for (end = first + 1; end < samples.size() && samples[end].continues_episode;) ++end;
    episodes.push_back(std::span(samples).subspan(first, end - first));
  }
  return episodes;
}

// One answer that an agent got from the model.
struct RecordedCall {
  std::vector<TokenId> prompt;
  Sample answer;  // as it was sampled, with at least one token
  float temperature = 1;
  double reward = 0;
};

// Turns the calls of each of a row's episodes into token sequences.
//
// A call whose prompt begins with an earlier call's prompt and answer extends that call's sequence,
// unless another call has done so. Any other call starts a sequence, in which its whole prompt is
// outside the loss mask. So each answer is in one loss mask, after exactly the tokens that it was
// sampled from. The result depends on the order of the calls only among prompts of equal length.
//
// The group's prompt is what all calls' prompts begin with, and may be empty. An episode without
// calls gets one sample without tokens. If an answer was cut off, so is its whole episode.
Group assemble_group(int64_t row, const std::vector<std::vector<RecordedCall>>& episodes);

}  // namespace rollmesh::schema
