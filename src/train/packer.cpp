#include "train/packer.h"

#include <algorithm>
#include <utility>

namespace rollmesh::train {
namespace {

// The tokens before the last scored one.
std::span<const spec::Token> fed_tokens(const spec::Sample& sample) {
  int64_t last = std::ssize(sample.mask) - 1;
  while (last > 0 && !sample.mask[last]) --last;
  return std::span(sample.tokens).first(std::max<int64_t>(0, last));
}

// Adds a sequence that continues `keys`, and returns its rows. The piece's slots start at `offset`.
Range feed(Piece& piece, int64_t offset, std::span<const spec::Token> tokens,
           std::vector<Range> keys) {
  const Range rows = {piece.size(), std::ssize(tokens)};
  keys.push_back({offset + rows.first, rows.size});
  piece.packed.ids.insert(piece.packed.ids.end(), tokens.begin(), tokens.end());
  piece.packed.segments.push_back({rows, std::move(keys)});
  return rows;
}

void score(Piece& piece, int64_t row, spec::Sample& sample, int64_t index) {
  if (index >= std::ssize(sample.mask) || !sample.mask[index]) return;
  piece.targets.push_back({.row = row,
                           .id = sample.tokens[index],
                           .kept = sample.kept.empty() ? nullptr : &sample.kept[index]});
  piece.origins.push_back({&sample, index});
}

}  // namespace

int64_t MicroBatch::slots() const {
  int64_t widest = 0;
  for (const Piece& branch : branches) widest = std::max(widest, branch.size());
  return trunk.size() + widest;
}

std::vector<MicroBatch> Packer::add(const spec::Prompt& prompt,
                                    std::span<spec::Sample* const> samples) {
  if (samples.empty()) return {};
  int64_t whole = std::ssize(prompt.tokens);
  for (const spec::Sample* sample : samples) whole += std::ssize(fed_tokens(*sample));
  std::vector<MicroBatch> complete;
  if (open_.trunk.size() + whole > max_tokens_) complete = flush();

  const bool is_cut = whole > max_tokens_;
  auto& [trunk, branches] = open_;
  const Range prefix = feed(trunk, 0, prompt.tokens, {});
  for (spec::Sample* sample : samples) {
    score(trunk, prefix.end() - 1, *sample, 0);
    const std::span<const spec::Token> tokens = fed_tokens(*sample);
    if (tokens.empty()) continue;
    if (is_cut && (branches.empty() ||
                   prefix.size + branches.back().size() + std::ssize(tokens) > max_tokens_)) {
      branches.emplace_back();
    }
    Piece& piece = is_cut ? branches.back() : trunk;
    const Range rows = feed(piece, is_cut ? prefix.size : 0, tokens, {prefix});
    for (int64_t row = 0; row < rows.size; ++row) score(piece, rows.first + row, *sample, row + 1);
  }
  if (is_cut) complete.push_back(std::exchange(open_, {}));
  return complete;
}

std::vector<MicroBatch> Packer::flush() {
  std::vector<MicroBatch> rest;
  if (open_.trunk.size() > 0) rest.push_back(std::exchange(open_, {}));
  return rest;
}

}  // namespace rollmesh::train
