#include "train/packer.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace rollmesh::train {
namespace {

// -1 if none is scored.
int64_t last_scored(const spec::Sample& sample) {
  return std::find(sample.mask.rbegin(), sample.mask.rend(), true).base() - sample.mask.begin() - 1;
}

}  // namespace

bool Packer::has_room(int64_t tokens) const {
  return open_.packed.ids.empty() || std::ssize(open_.packed.ids) + tokens <= max_tokens_;
}

Range Packer::feed(std::span<const spec::Token> tokens, const Range* prefix) {
  model::Packed& packed = open_.packed;
  const Range rows = {std::ssize(packed.ids), std::ssize(tokens)};
  if (tokens.empty()) return rows;
  packed.ids.insert(packed.ids.end(), tokens.begin(), tokens.end());
  packed.segments.push_back(
      {rows, prefix != nullptr ? std::vector{*prefix, rows} : std::vector{rows}});
  return rows;
}

std::vector<MicroBatch> Packer::add(const spec::Prompt& prompt,
                                    std::span<spec::Sample* const> samples) {
  int64_t whole = std::ssize(prompt.tokens);
  for (const spec::Sample* sample : samples) whole += std::max<int64_t>(0, last_scored(*sample));

  std::vector<MicroBatch> full;
  std::optional<Range> prefix;
  for (spec::Sample* sample : samples) {
    const int64_t last = last_scored(*sample);
    if (last < 0) continue;
    if (!has_room(prefix ? last : whole)) {
      full.push_back(std::exchange(open_, {}));
      prefix.reset();
    }
    if (!prefix) prefix = feed(prompt.tokens, nullptr);
    const Range rows = feed(std::span(sample->tokens).first(last), &*prefix);
    for (int64_t index = 0; index <= last; ++index) {
      if (!sample->mask[index]) continue;
      open_.targets.push_back({.row = index == 0 ? prefix->end() - 1 : rows.first + index - 1,
                               .id = sample->tokens[index],
                               .kept = sample->kept.empty() ? nullptr : &sample->kept[index]});
      open_.origins.push_back({sample, index});
    }
  }
  return full;
}

std::vector<MicroBatch> Packer::flush() {
  std::vector<MicroBatch> rest;
  if (!open_.targets.empty()) rest.push_back(std::exchange(open_, {}));
  return rest;
}

}  // namespace rollmesh::train
