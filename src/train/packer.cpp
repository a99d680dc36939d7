#include "train/packer.h"

#include <algorithm>
#include <utility>

namespace rollmesh::train {
namespace {

// The tokens that the model must read to score a sample: those before its last token in the mask.
std::span<const schema::TokenId> input_tokens(const schema::Sample& sample) {
  int64_t last = std::ssize(sample.mask) - 1;
  while (last > 0 && !sample.mask[last]) --last;
  return std::span(sample.tokens).first(std::max<int64_t>(0, last));
}

// Appends a sequence that attends to the KV slots in `keys` and to itself, and returns its rows.
// Row 0 of the input writes to KV slot `offset`.
Range append_sequence(PackedInput& input, int64_t offset, std::span<const schema::TokenId> tokens,
                      std::vector<Range> keys, kernels::StateSlots state,
                      const schema::Prompt& prompt) {
  const Range rows = {input.size(), std::ssize(tokens)};
  keys.push_back({offset + rows.first, rows.size});
  input.packed.ids.insert(input.packed.ids.end(), tokens.begin(), tokens.end());
  input.packed.segments.push_back({rows, std::move(keys), state});
  input.packed.add_images(prompt.images);
  input.data_rows.push_back(prompt.row);
  return rows;
}

Range append_prompt(PackedInput& input, const schema::Prompt& prompt) {
  return append_sequence(input, 0, prompt.tokens, {}, {.to = input.prompts++}, prompt);
}

// Makes the sample's token at `index` a target of the output at `row`, if it is in the loss mask.
void add_target(PackedInput& input, int64_t row, const schema::Sample& sample, int64_t index) {
  if (index >= std::ssize(sample.mask) || !sample.mask[index]) return;
  input.targets.push_back(
      {.row = row,
       .id = sample.tokens[index],
       .sampling_mask = sample.sampling_masks.empty() ? nullptr : &sample.sampling_masks[index]});
  input.origins.push_back({&sample, index});
}

// Appends a sample and its targets. The caller adds the target for the sample's first token, since
// the prompt's last row predicts that token.
void append_sample(PackedInput& input, int64_t offset, Range prefix, const schema::Prompt& prompt,
                   const schema::Sample& sample) {
  const std::span<const schema::TokenId> tokens = input_tokens(sample);
  if (tokens.empty()) return;
  // The sample continues the input's newest prompt, or else the prompt of its split group.
  const int64_t state_slot = std::max<int64_t>(0, input.prompts - 1);
  const Range rows = append_sequence(input, offset, tokens, {prefix}, {.from = state_slot}, prompt);
  for (int64_t row = 0; row < rows.size; ++row)
    add_target(input, rows.first + row, sample, row + 1);
}

MicroBatch make_micro_batch(PackedInput input, int64_t prompt_cache_slots = 0) {
  const PackedInputs inputs = {std::make_shared<const PackedInput>(std::move(input))};
  return {inputs, inputs, prompt_cache_slots};
}

}  // namespace

std::vector<MicroBatch> Packer::add(const schema::Prompt& prompt,
                                    std::span<const schema::Sample* const> samples) {
  if (samples.empty()) return {};
  if (!shares_prompts_) return add_with_prompt_copies(prompt, samples);
  int64_t sample_tokens = 0;
  for (const schema::Sample* sample : samples) sample_tokens += std::ssize(input_tokens(*sample));
  const int64_t group_tokens = std::ssize(prompt.tokens) + sample_tokens;
  std::vector<MicroBatch> complete;
  const bool has_all_groups = max_groups_ > 0 && current_.prompts == max_groups_;
  if (has_all_groups || current_.size() + group_tokens > max_tokens_) complete = flush();
  if (group_tokens > max_tokens_ && sample_tokens > 0 && may_split_) {
    split_group(prompt, samples, complete);
    return complete;
  }
  const Range prefix = append_prompt(current_, prompt);
  for (const schema::Sample* sample : samples) {
    add_target(current_, prefix.end() - 1, *sample, 0);
    append_sample(current_, 0, prefix, prompt, *sample);
  }
  return complete;
}

std::vector<MicroBatch> Packer::add_with_prompt_copies(
    const schema::Prompt& prompt, std::span<const schema::Sample* const> samples) {
  std::vector<MicroBatch> complete;
  const std::size_t together = may_split_ ? 1 : samples.size();
  for (; !samples.empty(); samples = samples.subspan(together)) {
    int64_t tokens = 0;
    for (const schema::Sample* sample : samples.first(together))
      tokens += std::ssize(prompt.tokens) + std::ssize(input_tokens(*sample));
    if (current_.size() + tokens > max_tokens_)
      std::ranges::move(flush(), std::back_inserter(complete));
    for (const schema::Sample* sample : samples.first(together)) {
      const Range prefix = append_prompt(current_, prompt);
      add_target(current_, prefix.end() - 1, *sample, 0);
      append_sample(current_, 0, prefix, prompt, *sample);
    }
  }
  return complete;
}

void Packer::split_group(const schema::Prompt& prompt,
                         std::span<const schema::Sample* const> samples,
                         std::vector<MicroBatch>& complete) const {
  const auto prompt_input = std::make_shared<PackedInput>();
  const Range prefix = append_prompt(*prompt_input, prompt);
  std::vector<std::vector<const schema::Sample*>> chunks;
  int64_t size = 0;
  int64_t widest = 0;
  for (const schema::Sample* sample : samples) {
    add_target(*prompt_input, prefix.end() - 1, *sample, 0);
    const int64_t tokens = std::ssize(input_tokens(*sample));
    if (tokens == 0) continue;
    if (chunks.empty() || prefix.size + size + tokens > max_tokens_) {
      chunks.emplace_back();
      size = 0;
    }
    chunks.back().push_back(sample);
    size += tokens;
    widest = std::max(widest, size);
  }

  const std::size_t first = complete.size();
  // Micro-batches that are in flight together need separate KV slots, so they rotate through this
  // many regions after the prompt's slots.
  const int64_t regions = std::min(in_flight_, std::ssize(chunks));
  for (int64_t index = 0; index < std::ssize(chunks); ++index) {
    PackedInput input;
    for (const schema::Sample* sample : chunks[index]) {
      append_sample(input, prefix.size + (index % regions * widest), prefix, prompt, *sample);
    }
    complete.push_back(make_micro_batch(std::move(input), prefix.size + (regions * widest)));
  }
  complete[first].forward.insert(complete[first].forward.begin(), prompt_input);
  complete.back().backward.push_back(prompt_input);
}

std::vector<MicroBatch> Packer::flush() {
  std::vector<MicroBatch> rest;
  if (current_.size() > 0) rest.push_back(make_micro_batch(std::exchange(current_, {})));
  return rest;
}

}  // namespace rollmesh::train
