#include "generate/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace rollmesh::generate {
namespace {

// Returns where a chunk of a prompt can end, at `end` or after it. The tokens of a bidirectional
// image attend to later ones, so a chunk that reaches such an image runs to the image's end, even
// beyond the batch's budget.
int64_t find_chunk_end(const SchedulerRequest& request, int64_t end) {
  for (const schema::ImageSpan& span : request.images) {
    if (span.is_bidirectional && span.tokens.first < end && end < span.tokens.end())
      return span.tokens.end();
  }
  return end;
}

}  // namespace

Scheduler::Scheduler(const schema::CallOptions& options, int64_t pp)
    : max_batch_tokens_(options.micro_batch_tokens),
      max_in_flight_(pp),
      pool_(options.cache_tokens / schema::page_tokens),
      states_(options.state_slots) {}

void Scheduler::add(SchedulerRequest request) {
  const int64_t prompt_tokens = std::ssize(request.prompt);
  // A sample's last token is never run through the model, so it needs no KV slot.
  const int64_t max_cached = request.max_new_tokens - 1;
  if (prompt_tokens == 0) throw InputError("a prompt has no tokens. Give it some text.");
  if (pages_for(prompt_tokens) + pages_for(max_cached) > pool_.capacity()) {
    throw InputError(concat("a prompt of ", prompt_tokens, " tokens and ", request.max_new_tokens,
                            " new ones do not fit a KV cache of ",
                            pool_.capacity() * schema::page_tokens,
                            " tokens. Raise placement.generate.cache_tokens."));
  }
  SequenceGroup& group = requests_[request.id];
  group.prompt = {.request = request.id, .length = prompt_tokens, .limit = prompt_tokens};
  for (const int64_t length : request.sample_lengths) {
    group.samples.push_back({.request = request.id,
                             .sample = std::ssize(group.samples),
                             .length = length,
                             .limit = max_cached});
    group.has_sampled |= length != 0;
  }
  waiting_.push_back(&group.prompt);
  for (Sequence& sample : group.samples) {
    if (sample.length == ended_length || request.kv_role == KvTransferRole::producer) continue;
    waiting_.push_back(&sample);
    ++group.unfinished;
  }
  group.request = std::move(request);
}

bool Scheduler::shares_state_slot(const Sequence& sequence) const {
  return is_recurrent() && sequence.sample != prompt_index &&
         requests_.at(sequence.request).samples.size() == 1;
}

void Scheduler::release(Sequence& sequence) {
  pool_.release(sequence.pages);
  if (sequence.state.to != kernels::no_state) states_.release(sequence.state.to);
  sequence.state = {};
  sequence.computed = 0;
}

void Scheduler::remove(Sequence& sequence) {
  release(sequence);
  if (std::erase(running_, &sequence) > 0) return;
  const auto found = std::ranges::find(waiting_, &sequence);
  if (found != waiting_.end()) waiting_.erase(found);
}

void Scheduler::remove(int64_t request) {
  const auto entry = requests_.extract(request);
  if (entry.empty()) return;
  for (Sequence& sample : entry.mapped().samples) {
    if (sample.length != ended_length) remove(sample);
  }
  remove(entry.mapped().prompt);
}

// Preempts the newest running sequences until the rest fit the KV cache. Then admits waiting
// sequences, in order, while there is room.
void Scheduler::preempt_and_admit() {
  int64_t needed = 0;
  for (const Sequence* sequence : running_) needed += pages_for(sequence->length);
  // A sample that has overwritten its prompt's state takes the prompt, which precedes it, along.
  for (bool lost_prompt = false; lost_prompt || needed > pool_.capacity();) {
    Sequence* newest = running_.back();
    lost_prompt = shares_state_slot(*newest) && newest->computed > 0;
    needed -= pages_for(newest->length);
    release(*newest);
    running_.pop_back();
    waiting_.push_front(newest);
  }

  // Admission reserves every sequence's next page too, so that a sequence is not preempted as soon
  // as it is admitted.
  const auto pages_to_reserve = [](const Sequence* sequence) {
    return pages_for(std::min(sequence->length + schema::page_tokens, sequence->limit));
  };
  int64_t reserved = 0;
  for (const Sequence* sequence : running_) reserved += pages_to_reserve(sequence);
  for (; !waiting_.empty(); waiting_.pop_front()) {
    Sequence* next = waiting_.front();
    reserved += pages_to_reserve(next);
    if (reserved > pool_.capacity()) break;
    if (is_recurrent() && !shares_state_slot(*next)) {
      if (states_.in_use() == schema::running_state_slots(states_.capacity())) break;
      next->state.to = states_.allocate();
    }
    running_.push_back(next);
  }
}

void Scheduler::reuse_prefix(Sequence& prompt) {
  const SchedulerRequest& request = requests_.at(prompt.request).request;
  // The prompt's last token is always computed, because the first token is sampled from its output.
  pool_.match_prefix(prompt.pages, request.prefix(prompt.length - 1));
  if (is_recurrent()) {
    int64_t pages = std::ssize(prompt.pages);
    prompt.save_points = {pages * schema::page_tokens,
                          (prompt.length - 1) / schema::page_tokens * schema::page_tokens};
    while (pages > 0 && !states_.has_saved(pool_.prefix_id(prompt.pages[pages - 1]))) --pages;
    pool_.release(prompt.pages, pages);
    if (pages > 0) prompt.state.from = states_.reuse(pool_.prefix_id(prompt.pages.back()));
  }
  prompt.computed = std::ssize(prompt.pages) * schema::page_tokens;
}

kernels::StateSlots Scheduler::advance_state(Sequence& sequence) {
  if (!is_recurrent()) return {};
  auto& [from, to] = sequence.state;
  if (sequence.sample != prompt_index) {
    const int64_t prompt = requests_.at(sequence.request).prompt.state.to;
    const int64_t own = shares_state_slot(sequence) ? prompt : to;
    return {sequence.computed == 0 ? prompt : own, own};
  }
  // Saving copies nothing: the pool keeps the slot, and the prompt continues in another.
  if (from == to && std::ranges::count(sequence.save_points, sequence.computed) > 0)
    to = states_.save(to, pool_.prefix_id(sequence.pages.back()));
  return {std::exchange(from, to), to};
}

ScheduledTokens Scheduler::schedule_tokens(Sequence& sequence, int64_t tokens) {
  SequenceGroup& group = requests_.at(sequence.request);
  for (const int64_t point : sequence.save_points) {
    if (point > sequence.computed) tokens = std::min(tokens, point - sequence.computed);
  }
  const bool is_prompt = sequence.sample == prompt_index;
  if (is_prompt)
    tokens = find_chunk_end(group.request, sequence.computed + tokens) - sequence.computed;
  ScheduledTokens chunk = {sequence.request, sequence.sample, {sequence.computed, tokens}, {}, {}};
  chunk.state = advance_state(sequence);
  sequence.computed += tokens;
  int64_t own_tokens = sequence.computed;  // those in the sequence's own pages
  if (!is_prompt) {
    const int64_t prompt = group.prompt.length;
    const int64_t room = is_contiguous(group) ? round_up(prompt, schema::page_tokens) - prompt : 0;
    own_tokens -= std::min(own_tokens, room);
    append_slots(group.prompt.pages, prompt + sequence.computed - own_tokens, chunk.keys);
  }
  pool_.grow(sequence.pages, own_tokens);
  append_slots(sequence.pages, own_tokens, chunk.keys);
  if (is_prompt) {
    pool_.cache_prefix(sequence.pages, group.request.prefix(sequence.computed),
                       chunk.tokens.first / schema::page_tokens);
  }

  if (sequence.computed < sequence.length) return chunk;
  if (!is_prompt) {
    chunk.sampled = {sequence.sample, 1};
  } else if (!group.has_sampled) {
    chunk.sampled = {0, std::ssize(group.samples)};
    group.has_sampled = true;
  }
  chunk.kv_role = group.request.kv_role;
  return chunk;
}

ScheduledTokens Scheduler::schedule_import(Sequence& prompt) {
  // The KV cache is imported only once. After a preemption, this replica does the prefill itself.
  requests_.at(prompt.request).request.kv_role = KvTransferRole::none;
  prompt.computed = prompt.length;
  pool_.grow(prompt.pages, prompt.length);
  ScheduledTokens chunk = {
      .request = prompt.request, .kv_role = KvTransferRole::consumer, .state = prompt.state};
  append_slots(prompt.pages, prompt.length, chunk.keys);
  return chunk;
}

std::vector<ScheduledTokens> Scheduler::schedule() {
  states_.begin_batch();
  preempt_and_admit();
  std::vector<ScheduledTokens> batch;
  const auto uncomputed = [](const Sequence* sequence) {
    return sequence->awaits_output ? 0 : sequence->length - sequence->computed;
  };
  int64_t pending_tokens = 0;
  for (const Sequence* sequence : running_)
    pending_tokens += sequence->awaits_output ? 1 : uncomputed(sequence);
  int64_t budget = std::min(max_batch_tokens_, ceil_div(pending_tokens, max_in_flight_));
  // A prompt precedes its samples in the queue, so a sample is scheduled only once its prompt's
  // prefill has been scheduled in full.
  for (Sequence* sequence : running_) {
    if (budget > 0 && sequence->sample == prompt_index && sequence->computed == 0) {
      if (requests_.at(sequence->request).request.kv_role == KvTransferRole::consumer) {
        batch.push_back(schedule_import(*sequence));
        continue;
      }
      if (requests_.at(sequence->request).request.reuses_prefix) reuse_prefix(*sequence);
    }
    while (const int64_t tokens = std::min(budget, uncomputed(sequence)))
      budget -=
          std::min(budget, batch.emplace_back(schedule_tokens(*sequence, tokens)).tokens.size);
  }
  for (const ScheduledTokens& chunk : batch) {
    for (int64_t sample = chunk.sampled.first; sample < chunk.sampled.end(); ++sample) {
      requests_.at(chunk.request).samples[sample].awaits_output = true;
    }
    if (chunk.kv_role == KvTransferRole::producer) remove(chunk.request);
  }
  return batch;
}

void Scheduler::extend_sample(int64_t request, int64_t sample, int64_t length) {
  Sequence& sequence = requests_.at(request).samples[sample];
  if (length == sequence.length) return;
  sequence.length = length;
  sequence.awaits_output = false;
}

void Scheduler::pause_sample(int64_t request, int64_t sample) {
  requests_.at(request).samples[sample].awaits_output = true;
}

void Scheduler::cache_sample(int64_t request, std::span<const schema::TokenId> tokens) {
  SequenceGroup& group = requests_.at(request);
  const Sequence& sample = group.samples.front();
  if (!is_contiguous(group) || sample.computed == 0) return;
  const int64_t full_pages = group.prompt.length / schema::page_tokens;
  // An imported prompt is not in the prefix cache, so nothing could find what follows it.
  if (full_pages > 0 && pool_.prefix_id(group.prompt.pages[full_pages - 1]) == 0) return;
  std::vector<schema::TokenId> whole = group.request.prompt;
  whole.insert(whole.end(), tokens.begin(),
               tokens.begin() + std::min(sample.computed, std::ssize(tokens)));
  PageTable pages = group.prompt.pages;
  pages.insert(pages.end(), sample.pages.begin(), sample.pages.end());
  PagePool::Prefix prefix = group.request.prefix(0);
  prefix.tokens = whole;
  pool_.cache_prefix(pages, prefix, full_pages);
}

bool Scheduler::end_sample(int64_t request, int64_t sample) {
  SequenceGroup& group = requests_.at(request);
  Sequence& sequence = group.samples[sample];
  sequence.length = ended_length;
  remove(sequence);
  if (--group.unfinished > 0) return false;
  remove(request);
  return true;
}

}  // namespace rollmesh::generate
