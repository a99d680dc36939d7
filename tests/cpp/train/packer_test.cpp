#include "train/packer.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

namespace rollmesh::train {
namespace {

using Tokens = std::vector<schema::TokenId>;

// `common` tokens that every call returns, and then `own` tokens that follow from `name`.
Tokens make_tokens(int64_t common, int64_t own, schema::TokenId name) {
  Tokens tokens(common + own, 1000 + name);
  std::iota(tokens.begin(), tokens.begin() + common, 0);
  return tokens;
}

schema::Group make_group(Tokens prompt, const std::vector<Tokens>& samples) {
  schema::Group group = {.prompt = {.tokens = std::move(prompt)}};
  for (const Tokens& tokens : samples)
    group.samples.push_back({.tokens = tokens, .mask = std::vector(tokens.size(), true)});
  return group;
}

std::vector<MicroBatch> pack(const PackingOptions& options,
                             const std::vector<schema::Group>& groups) {
  Packer packer(options);
  std::vector<MicroBatch> batches;
  for (const schema::Group& group : groups) {
    std::vector<const schema::Sample*> samples;
    for (const schema::Sample& sample : group.samples) samples.push_back(&sample);
    std::ranges::move(packer.add(group.prompt, samples), std::back_inserter(batches));
  }
  std::ranges::move(packer.flush(), std::back_inserter(batches));
  return batches;
}

// The number of rows of each input.
std::vector<int64_t> count_rows(const PackingOptions& options,
                                const std::vector<schema::Group>& groups) {
  std::vector<int64_t> counts;
  for (const MicroBatch& batch : pack(options, groups)) {
    for (const auto& input : batch.forward) counts.push_back(input->size());
  }
  return counts;
}

using Counts = std::vector<int64_t>;

TEST(PackerTest, AMicroBatchEndsAtItsLimitOfTokensOrOfGroups) {
  const std::vector groups(7, make_group({1, 2}, {{3, 4}}));  // three rows each
  EXPECT_EQ(count_rows({.max_tokens = 12}, groups), (Counts{12, 9}));
  EXPECT_EQ(count_rows({.max_tokens = 12, .max_groups = 3}, groups), (Counts{9, 9, 3}));
  EXPECT_EQ(count_rows({.max_tokens = 12, .max_groups = 5}, groups), (Counts{12, 9}));
}

TEST(PackerTest, PromptsWithACommonBeginningShareItsRowsInEachMicroBatch) {
  std::vector<schema::Group> groups;
  for (int name = 0; name < 5; ++name)
    groups.push_back(make_group(make_tokens(20, 3, name), {{7, 8, 9}}));
  EXPECT_EQ(count_rows({.max_tokens = 35, .sharing = Sharing::prefixes}, groups), (Counts{35, 30}));
  EXPECT_EQ(count_rows({.max_tokens = 50, .sharing = Sharing::prompts}, groups),
            (Counts{50, 50, 25}));
  EXPECT_EQ(
      pack({.max_tokens = 35, .sharing = Sharing::prefixes}, groups)[0].forward[0]->received_tokens,
      3 * 25);
  // The same ids may stand for different images.
  for (schema::Group& group : groups) group.prompt.images = {{.tokens = {2, 4}}};
  EXPECT_EQ(count_rows({.max_tokens = 50, .sharing = Sharing::prefixes}, groups),
            (Counts{50, 50, 25}));
}

TEST(PackerTest, SamplesWithACommonBeginningShareItsRowsButNotItsTargets) {
  std::vector<Tokens> samples;
  for (int name = 0; name < 3; ++name) samples.push_back(make_tokens(10, 5, name));
  std::vector groups = {make_group({1, 2}, samples)};
  const auto count = [&](int64_t max_tokens) {
    return count_rows({.max_tokens = max_tokens, .sharing = Sharing::prefixes}, groups);
  };
  EXPECT_EQ(count(42), (Counts{24}));
  EXPECT_EQ(count(41), (Counts{2, 18, 14}));
  for (schema::Sample& sample : groups[0].samples) std::fill_n(sample.mask.begin(), 10, false);
  EXPECT_EQ(count(24), (Counts{24}));
  EXPECT_EQ(count(23), (Counts{2, 18, 14}));
}

// Sequences that are mostly copies of each other's beginnings, with random loss masks.
std::vector<schema::Group> make_similar_groups(std::mt19937& random) {
  std::vector<Tokens> earlier = {{}};
  const auto draw = [&] {
    Tokens tokens = earlier[random() % earlier.size()];
    if (random() % 2 == 0) tokens.resize(random() % (tokens.size() + 1));
    for (auto more = random() % 3 * 6; more > 0; --more)
      tokens.push_back(static_cast<schema::TokenId>(random() % 3));
    return earlier.emplace_back(tokens);
  };
  std::vector<schema::Group> groups;
  for (int index = 0; index < 6; ++index) {
    schema::Group& group =
        groups.emplace_back(make_group(draw(), {draw(), draw(), draw(), draw()}));
    if (group.prompt.tokens.empty()) group.prompt.tokens = {1};
    for (schema::Sample& sample : group.samples)
      for (auto&& is_trained : sample.mask) is_trained = random() % 4 > 0;
  }
  return groups;
}

using Contexts = std::multimap<std::pair<const schema::Sample*, int64_t>, Tokens>;

// Runs the inputs as a model would, and returns the tokens that each target's row attends to.
Contexts list_contexts(const std::vector<MicroBatch>& batches) {
  Contexts contexts;
  std::map<int64_t, schema::TokenId> cache;
  const auto run = [&](const PackedInput& input) {
    std::vector<Tokens> by_row;
    for (const kernels::Segment& segment : input.packed.segments) {
      Tokens seen;
      for (const int64_t slot : segment.last_slots(segment.length())) {
        const bool is_query = std::ssize(seen) >= segment.first_position();
        if (is_query)
          cache[slot] = static_cast<schema::TokenId>(input.packed.ids.at(by_row.size()));
        seen.push_back(cache.at(slot));
        if (is_query) by_row.push_back(seen);
      }
    }
    for (std::size_t target = 0; target < input.targets.size(); ++target) {
      const auto [sample, index] = input.origins[target];
      contexts.insert({{sample, index}, by_row.at(input.targets[target].row)});
    }
  };
  for (const MicroBatch& batch : batches) {
    if (batch.prompt_cache_slots == 0 || batch.has_prompt()) cache.clear();
    for (const auto& input : batch.forward) run(*input);
  }
  return contexts;
}

Contexts list_true_contexts(const std::vector<schema::Group>& groups) {
  Contexts contexts;
  for (const schema::Group& group : groups) {
    for (const schema::Sample& sample : group.samples) {
      Tokens seen = group.prompt.tokens;
      for (int64_t index = 0; index < std::ssize(sample.tokens); ++index) {
        if (sample.mask[index]) contexts.insert({{&sample, index}, seen});
        seen.push_back(sample.tokens[index]);
      }
    }
  }
  return contexts;
}

TEST(PackerTest, EachTargetIsScoredOnceAndSeesExactlyItsOwnSequence) {
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    const std::vector<schema::Group> groups = make_similar_groups(random);
    for (const Sharing sharing : {Sharing::nothing, Sharing::prompts, Sharing::prefixes}) {
      const PackingOptions options = {.max_tokens = static_cast<int64_t>(random() % 150),
                                      .in_flight = 1 + (round % 3),
                                      .sharing = sharing};
      ASSERT_EQ(list_contexts(pack(options, groups)), list_true_contexts(groups)) << round;
    }
  }
}

}  // namespace
}  // namespace rollmesh::train
