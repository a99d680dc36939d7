#include "train/packed_input.h"

#include <algorithm>
#include <utility>

#include "base/ranges.h"

namespace rollmesh::train {
namespace {

// Returns `model::ScoredToken::temperature` for a token in the sample's loss mask.
float find_temperature(const schema::Sample& sample, int64_t index) {
  const auto call = std::ranges::upper_bound(
      sample.calls, index, {}, [](const schema::AgentCall& each) { return each.tokens.end(); });
  return call == sample.calls.end() ? 0 : call->temperature;
}

}  // namespace

std::span<const schema::TokenId> input_tokens(const schema::Sample& sample) {
  int64_t last = std::ssize(sample.mask) - 1;
  while (last > 0 && !sample.mask[last]) --last;
  return std::span(sample.tokens).first(std::max<int64_t>(0, last));
}

void InputBuilder::add_prompt(const schema::Prompt& prompt) {
  prompt_ = &prompt;
  samples_ = {};
  prompt_slots_.clear();
  if (prompt.tokens.empty()) return;
  prompt_slots_ = append(prompt.tokens, {}, {.to = input_.prompts++}, prompts_);
}

void InputBuilder::continue_prompt(const schema::Prompt& prompt, int64_t first_slot) {
  prompt_ = &prompt;
  prompt_slots_ = {{0, std::ssize(prompt.tokens)}};
  first_slot_ = first_slot;
}

void InputBuilder::add_first_target(const schema::Sample& sample) {
  if (!prompt_slots_.empty()) add_target(prompt_slots_.back().end() - 1, sample, 0);
}

void InputBuilder::add_sample(const schema::Sample& sample) {
  // A prompt in another input has left its recurrent state in slot 0.
  const kernels::StateSlots state = {.from = prompt_->tokens.empty()
                                                 ? kernels::no_state
                                                 : std::max<int64_t>(0, input_.prompts - 1)};
  int64_t index = 0;
  for (const Range run : append(input_tokens(sample), prompt_slots_, state, samples_)) {
    for (int64_t slot = run.first; slot < run.end(); ++slot) add_target(slot, sample, ++index);
  }
}

int64_t InputBuilder::count_new_rows(const schema::Prompt& prompt) const {
  return std::ssize(prompt.tokens) -
         (may_share(prompt) ? count_values(prompts_.find(prompt.tokens)) : 0);
}

int64_t InputBuilder::count_new_rows(const schema::Sample& sample) const {
  const std::span<const schema::TokenId> tokens = input_tokens(sample);
  return std::ssize(tokens) - count_values(samples_.find(tokens));
}

PackedInput InputBuilder::take() {
  return std::exchange(*this, InputBuilder(shares_prefixes_)).input_;
}

std::vector<Range> InputBuilder::append(std::span<const schema::TokenId> tokens,
                                        std::vector<Range> before, kernels::StateSlots state,
                                        PrefixIndex& index) {
  input_.received_tokens += std::ssize(tokens);
  std::vector<Range> slots = may_share(*prompt_) ? index.find(tokens) : std::vector<Range>();
  const std::span<const schema::TokenId> rest = tokens.subspan(count_values(slots));
  if (rest.empty()) return slots;
  const Range rows = {input_.size(), std::ssize(rest)};
  slots.push_back({first_slot_ + rows.first, rows.size});
  before.insert(before.end(), slots.begin(), slots.end());
  input_.packed.ids.insert(input_.packed.ids.end(), rest.begin(), rest.end());
  input_.packed.segments.push_back({rows, std::move(before), state});
  input_.packed.add_images(prompt_->images);
  input_.data_rows.push_back(prompt_->row);
  if (may_share(*prompt_)) index.add(tokens, slots);
  return slots;
}

void InputBuilder::add_target(int64_t slot, const schema::Sample& sample, int64_t index) {
  if (index >= std::ssize(sample.mask) || !sample.mask[index]) return;
  input_.targets.push_back(
      {.row = slot - first_slot_,
       .id = sample.tokens[index],
       .sampling_mask = sample.sampling_masks.empty() ? nullptr : &sample.sampling_masks[index],
       .temperature = find_temperature(sample, index)});
  input_.origins.push_back({&sample, index});
}

}  // namespace rollmesh::train
