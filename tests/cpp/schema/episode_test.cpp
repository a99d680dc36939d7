#include "schema/episode.h"

#include <gtest/gtest.h>

#include <random>

namespace rollmesh::schema {
namespace {

using Tokens = std::vector<TokenId>;

RecordedCall make_call(Tokens prompt, const Tokens& answer) {
  return {.prompt = std::move(prompt),
          .answer = {.tokens = answer,
                     .mask = std::vector<bool>(answer.size(), true),
                     .log_probs = std::vector<float>(answer.size(), -1),
                     .versions = std::vector<int64_t>(answer.size())}};
}

Tokens join(Tokens first, std::span<const TokenId> second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

TEST(EpisodeTest, ExtendsASequenceOnceAndMasksTheContextOfABranch) {
  const Group group = assemble_group(
      7, {{make_call({1, 2, 3, 4}, {5}), make_call({1, 2}, {3}), make_call({1, 2, 3, 4}, {6})},
          {},
          {make_call({1, 9}, {8})}});
  EXPECT_EQ(group.prompt.tokens, Tokens{1});
  ASSERT_EQ(group.samples.size(), 4);
  EXPECT_EQ(group.samples[0].tokens, (Tokens{2, 3, 4, 5}));
  EXPECT_EQ(group.samples[0].mask, (std::vector{false, true, false, true}));
  EXPECT_EQ(group.samples[1].mask, (std::vector{false, false, false, true}));
  EXPECT_DOUBLE_EQ(group.samples[1].episode_share, 1.0 / 3);
  EXPECT_TRUE(group.samples[2].tokens.empty());
  EXPECT_EQ(list_episodes(group.samples).size(), 3);
}

TEST(EpisodeTest, IsCutOffAsAWhole) {
  RecordedCall ended = make_call({1}, {2});
  ended.answer.finish = FinishReason::stop;
  const Group group = assemble_group(0, {{ended}, {ended, make_call({3}, {4})}});
  EXPECT_EQ(group.samples.at(0).finish, FinishReason::stop);
  EXPECT_EQ(group.samples.at(1).finish, FinishReason::length);
}

TEST(EpisodeTest, TrainsEachAnswerOnceAfterItsOwnPrompt) {
  std::mt19937 random(1);
  const auto draw = [&] {
    Tokens tokens(1 + (random() % 3));
    for (TokenId& token : tokens) token = static_cast<TokenId>(random() % 2);
    return tokens;
  };
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<RecordedCall> calls = {make_call(draw(), draw())};
    std::size_t sampled = calls[0].answer.tokens.size();
    while (calls.size() < 8) {
      const RecordedCall& earlier = calls[random() % calls.size()];
      Tokens history = join(earlier.prompt, earlier.answer.tokens);
      history.resize(history.size() - (random() % 2));
      calls.push_back(make_call(join(history, draw()), draw()));
      sampled += calls.back().answer.tokens.size();
    }
    const Group group = assemble_group(0, {calls});
    for (const Sample& sample : group.samples) {
      sampled -= std::ranges::count(sample.mask, true);
      for (const AgentCall& call : sample.calls) {
        const RecordedCall& recorded = calls[call.index];
        EXPECT_EQ(join(group.prompt.tokens, std::span(sample.tokens).first(call.tokens.end())),
                  join(recorded.prompt, recorded.answer.tokens));
      }
    }
    EXPECT_EQ(sampled, 0);
  }
}

}  // namespace
}  // namespace rollmesh::schema
