#include "train/packer.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

namespace rollmesh::train {
namespace {

MicroBatch make_micro_batch(PackedInput input, int64_t prompt_cache_slots = 0) {
  const PackedInputs inputs = {std::make_shared<const PackedInput>(std::move(input))};
  return {inputs, inputs, prompt_cache_slots};
}

// A sample's first token is left out, since a row of the prompt predicts it.
int64_t count_targets(const schema::Sample& sample) {
  return std::ranges::count(sample.mask | std::views::drop(1), true);
}

}  // namespace

Sharing find_sharing(const schema::ModelSpec& spec) {
  if (spec.has_own_cache()) return Sharing::nothing;
  return schema::has_sequence_state(spec) ? Sharing::prompts : Sharing::prefixes;
}

std::vector<MicroBatch> Packer::add(const schema::Prompt& prompt, Samples samples) {
  if (samples.empty()) return {};
  if (options_.sharing == Sharing::nothing || prompt.tokens.empty())
    return add_with_prompt_copies(prompt, samples);
  const std::vector<Chunk> uncut =
      make_chunks(prompt, samples, std::numeric_limits<int64_t>::max());
  const Chunk whole = uncut.empty() ? Chunk() : uncut.front();
  const auto fits = [&] {
    const int64_t rows = current_.input().size() + current_.count_new_rows(prompt) + whole.rows;
    return std::max(rows, current_targets_ + whole.targets) <= options_.max_tokens;
  };
  std::vector<MicroBatch> complete;
  const bool has_all_groups =
      options_.max_groups > 0 && current_.input().prompts == options_.max_groups;
  if (has_all_groups || !fits()) complete = flush();
  if (!fits() && whole.rows > 0 && options_.may_split) {
    std::ranges::move(split_group(prompt, samples), std::back_inserter(complete));
  } else {
    append(prompt, samples);
  }
  return complete;
}

std::vector<MicroBatch> Packer::flush() {
  std::vector<MicroBatch> rest;
  if (current_.input().size() > 0) rest.push_back(make_micro_batch(current_.take()));
  current_targets_ = 0;
  return rest;
}

std::vector<Packer::Chunk> Packer::make_chunks(const schema::Prompt& prompt, Samples samples,
                                               int64_t limit) const {
  std::vector<Chunk> chunks;
  InputBuilder trial = make_builder();
  for (const schema::Sample* sample : samples) {
    if (input_tokens(*sample).empty()) continue;
    if (chunks.empty() || trial.input().size() + trial.count_new_rows(*sample) > limit ||
        chunks.back().targets + count_targets(*sample) > limit) {
      chunks.emplace_back();
      trial = make_builder();
      trial.continue_prompt(prompt, std::ssize(prompt.tokens));
    }
    trial.add_sample(*sample);
    chunks.back().samples.push_back(sample);
    chunks.back().rows = trial.input().size();
    chunks.back().targets += count_targets(*sample);
  }
  return chunks;
}

void Packer::append(const schema::Prompt& prompt, Samples samples) {
  current_.add_prompt(prompt);
  for (const schema::Sample* sample : samples) {
    current_.add_first_target(*sample);
    current_.add_sample(*sample);
    current_targets_ += count_targets(*sample);
  }
}

std::vector<MicroBatch> Packer::add_with_prompt_copies(const schema::Prompt& prompt,
                                                       Samples samples) {
  std::vector<MicroBatch> complete;
  const std::size_t together = options_.may_split ? 1 : samples.size();
  for (; !samples.empty(); samples = samples.subspan(together)) {
    int64_t tokens = 0;
    for (const schema::Sample* sample : samples.first(together))
      tokens += std::ssize(prompt.tokens) + std::ssize(input_tokens(*sample));
    if (current_.input().size() + tokens > options_.max_tokens)
      std::ranges::move(flush(), std::back_inserter(complete));
    for (const schema::Sample* sample : samples.first(together)) append(prompt, {&sample, 1});
  }
  return complete;
}

std::vector<MicroBatch> Packer::split_group(const schema::Prompt& prompt, Samples samples) const {
  InputBuilder builder = make_builder();
  builder.add_prompt(prompt);
  for (const schema::Sample* sample : samples) builder.add_first_target(*sample);
  const auto prompt_input = std::make_shared<const PackedInput>(builder.take());
  const int64_t prompt_rows = prompt_input->size();
  const std::vector<Chunk> chunks = make_chunks(prompt, samples, options_.max_tokens - prompt_rows);
  const int64_t widest = std::ranges::max(chunks, {}, &Chunk::rows).rows;

  // Micro-batches that are in flight together need separate KV slots, so they rotate through this
  // many regions after the prompt's slots.
  const int64_t regions = std::min(options_.in_flight, std::ssize(chunks));
  std::vector<MicroBatch> batches;
  for (const Chunk& chunk : chunks) {
    builder.continue_prompt(prompt, prompt_rows + (std::ssize(batches) % regions * widest));
    for (const schema::Sample* sample : chunk.samples) builder.add_sample(*sample);
    batches.push_back(make_micro_batch(builder.take(), prompt_rows + (regions * widest)));
  }
  batches.front().forward.insert(batches.front().forward.begin(), prompt_input);
  batches.back().backward.push_back(prompt_input);
  return batches;
}

}  // namespace rollmesh::train
