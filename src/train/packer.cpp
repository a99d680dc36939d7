#include "train/packer.h"

#include <algorithm>
#include <utility>

namespace rollmesh::train {
namespace {

// The tokens before the last scored one.
std::span<const schema::TokenId> fed_tokens(const schema::Sample& sample) {
  int64_t last = std::ssize(sample.mask) - 1;
  while (last > 0 && !sample.mask[last]) --last;
  return std::span(sample.tokens).first(std::max<int64_t>(0, last));
}

// Adds a sequence that continues `keys`, and returns its rows. The piece's slots start at `offset`.
Range feed(PackedInput& piece, int64_t offset, std::span<const schema::TokenId> tokens,
           std::vector<Range> keys) {
  const Range rows = {piece.size(), std::ssize(tokens)};
  keys.push_back({offset + rows.first, rows.size});
  piece.packed.ids.insert(piece.packed.ids.end(), tokens.begin(), tokens.end());
  piece.packed.segments.push_back({rows, std::move(keys)});
  return rows;
}

void score(PackedInput& piece, int64_t row, const schema::Sample& sample, int64_t index) {
  if (index >= std::ssize(sample.mask) || !sample.mask[index]) return;
  piece.targets.push_back(
      {.row = row,
       .id = sample.tokens[index],
       .sampling_mask = sample.sampling_masks.empty() ? nullptr : &sample.sampling_masks[index]});
  piece.origins.push_back({&sample, index});
}

// Adds a sample but for its first token's score, which follows the prompt.
void feed_sample(PackedInput& piece, int64_t offset, Range prefix, const schema::Sample& sample) {
  const std::span<const schema::TokenId> tokens = fed_tokens(sample);
  if (tokens.empty()) return;
  const Range rows = feed(piece, offset, tokens, {prefix});
  for (int64_t row = 0; row < rows.size; ++row) score(piece, rows.first + row, sample, row + 1);
}

MicroBatch alone(PackedInput piece, int64_t shared_slots = 0) {
  const PackedInputs pieces = {std::make_shared<const PackedInput>(std::move(piece))};
  return {pieces, pieces, shared_slots};
}

}  // namespace

std::vector<MicroBatch> Packer::add(const schema::Prompt& prompt,
                                    std::span<const schema::Sample* const> samples) {
  if (samples.empty()) return {};
  int64_t fed = 0;
  for (const schema::Sample* sample : samples) fed += std::ssize(fed_tokens(*sample));
  const int64_t whole = std::ssize(prompt.tokens) + fed;
  std::vector<MicroBatch> complete;
  if (open_.size() + whole > max_tokens_) complete = flush();
  if (whole > max_tokens_ && fed > 0 && may_cut_) {
    cut(prompt, samples, complete);
    return complete;
  }
  const Range prefix = feed(open_, 0, prompt.tokens, {});
  for (const schema::Sample* sample : samples) {
    score(open_, prefix.end() - 1, *sample, 0);
    feed_sample(open_, 0, prefix, *sample);
  }
  return complete;
}

void Packer::cut(const schema::Prompt& prompt, std::span<const schema::Sample* const> samples,
                 std::vector<MicroBatch>& complete) const {
  const auto trunk = std::make_shared<PackedInput>();
  const Range prefix = feed(*trunk, 0, prompt.tokens, {});
  std::vector<std::vector<const schema::Sample*>> branches;
  int64_t size = 0;
  int64_t widest = 0;
  for (const schema::Sample* sample : samples) {
    score(*trunk, prefix.end() - 1, *sample, 0);
    const int64_t tokens = std::ssize(fed_tokens(*sample));
    if (tokens == 0) continue;
    if (branches.empty() || prefix.size + size + tokens > max_tokens_) {
      branches.emplace_back();
      size = 0;
    }
    branches.back().push_back(sample);
    size += tokens;
    widest = std::max(widest, size);
  }

  const std::size_t first = complete.size();
  const int64_t turns = std::min(in_flight_, std::ssize(branches));
  for (int64_t index = 0; index < std::ssize(branches); ++index) {
    PackedInput piece;
    for (const schema::Sample* sample : branches[index]) {
      feed_sample(piece, prefix.size + (index % turns * widest), prefix, *sample);
    }
    complete.push_back(alone(std::move(piece), prefix.size + (turns * widest)));
  }
  complete[first].forward.insert(complete[first].forward.begin(), trunk);
  complete.back().backward.push_back(trunk);
}

std::vector<MicroBatch> Packer::flush() {
  std::vector<MicroBatch> rest;
  if (open_.size() > 0) rest.push_back(alone(std::exchange(open_, {})));
  return rest;
}

}  // namespace rollmesh::train
