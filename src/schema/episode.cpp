#include "schema/episode.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace rollmesh::schema {
namespace {

using Tokens = std::span<const TokenId>;

Tokens find_common_prompt(const std::vector<std::vector<RecordedCall>>& episodes) {
  std::optional<Tokens> common;
  for (const RecordedCall& call : episodes | std::views::join) {
    const Tokens known = common.value_or(call.prompt);
    common = Tokens(known.begin(), std::ranges::mismatch(known, call.prompt).in1);
  }
  return common.value_or(Tokens());
}

template <class Item>
void append(std::vector<Item>& to, const std::vector<Item>& from) {
  to.insert(to.end(), from.begin(), from.end());
}

// `context` is the call's prompt without the group's, and begins with the sequence's tokens.
void append_call(Sample& sequence, Tokens context, const RecordedCall& call, int64_t index) {
  const Sample& answer = call.answer;
  sequence.tokens.assign(context.begin(), context.end());
  sequence.mask.resize(context.size());
  sequence.log_probs.resize(context.size());
  sequence.versions.resize(context.size(), answer.versions.front());
  if (!answer.sampling_masks.empty()) sequence.sampling_masks.resize(context.size());

  append(sequence.tokens, answer.tokens);
  append(sequence.mask, answer.mask);
  append(sequence.log_probs, answer.log_probs);
  append(sequence.versions, answer.versions);
  append(sequence.sampling_masks, answer.sampling_masks);
  if (!sequence.sampling_masks.empty()) sequence.sampling_masks.resize(sequence.tokens.size());
  sequence.calls.push_back(
      {index, {std::ssize(context), std::ssize(answer.tokens)}, call.temperature, call.reward});
}

std::vector<Sample> assemble_episode(const std::vector<RecordedCall>& calls,
                                     std::size_t common_tokens) {
  std::vector<int64_t> by_length(calls.size());
  std::iota(by_length.begin(), by_length.end(), 0);
  std::ranges::sort(by_length, {},
                    [&](int64_t at) { return std::pair(calls[at].prompt.size(), at); });
  std::vector<Sample> sequences;
  double sampled_tokens = 0;
  for (const int64_t index : by_length) {
    const Tokens context = Tokens(calls[index].prompt).subspan(common_tokens);
    Sample* longest = nullptr;
    for (Sample& sequence : sequences) {
      if (std::ranges::mismatch(sequence.tokens, context).in1 == sequence.tokens.end() &&
          (longest == nullptr || sequence.tokens.size() > longest->tokens.size()))
        longest = &sequence;
    }
    if (longest == nullptr) longest = &sequences.emplace_back();
    append_call(*longest, context, calls[index], index);
    sampled_tokens += real(std::ssize(calls[index].answer.tokens));
  }
  const bool is_cut_off = std::ranges::any_of(
      calls, [](const RecordedCall& call) { return call.answer.finish == FinishReason::length; });
  for (Sample& sequence : sequences) {
    sequence.finish = is_cut_off ? FinishReason::length : FinishReason::stop;
    sequence.continues_episode = &sequence != &sequences.front();
    sequence.episode_share = real(std::ranges::count(sequence.mask, true)) / sampled_tokens;
  }
  if (sequences.empty()) sequences.emplace_back();
  return sequences;
}

}  // namespace

Group assemble_group(int64_t row, const std::vector<std::vector<RecordedCall>>& episodes) {
  const Tokens common = find_common_prompt(episodes);
  Group group = {.prompt = {row, {common.begin(), common.end()}}};
  for (const std::vector<RecordedCall>& calls : episodes)
    std::ranges::move(assemble_episode(calls, common.size()), std::back_inserter(group.samples));
  return group;
}

}  // namespace rollmesh::schema
