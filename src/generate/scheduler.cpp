#include "generate/scheduler.h"

#include <algorithm>

#include "base/error.h"

namespace rollmesh::generate {

Scheduler::Scheduler(const schema::CallOptions& options, int64_t pp)
    : pass_tokens_(options.micro_batch_tokens),
      in_flight_(pp),
      pool_(options.cache_tokens / schema::page_tokens) {}

void Scheduler::add(SchedulerRequest request) {
  const int64_t prompt_tokens = std::ssize(request.prompt);
  // A sample's last token is never fed.
  const int64_t fed = request.max_new_tokens - 1;
  if (prompt_tokens == 0) throw InputError("a prompt has no tokens. Give it some text.");
  if (pages_for(prompt_tokens) + pages_for(fed) > pool_.capacity()) {
    throw InputError(concat("a prompt of ", prompt_tokens, " tokens and ", request.max_new_tokens,
                            " new ones do not fit a KV cache of ",
                            pool_.capacity() * schema::page_tokens,
                            " tokens. Raise placement.generate.cache_tokens."));
  }
  SequenceGroup& family = requests_[request.id];
  family.prompt = {.request = request.id, .length = prompt_tokens, .limit = prompt_tokens};
  for (const int64_t drawn : request.drawn) {
    family.samples.push_back({.request = request.id,
                              .sample = std::ssize(family.samples),
                              .length = drawn,
                              .limit = fed});
    family.has_drawn |= drawn != 0;
  }
  waiting_.push_back(&family.prompt);
  for (Sequence& sample : family.samples) {
    if (sample.length == has_ended || request.kv_role == KvTransferRole::producer) continue;
    waiting_.push_back(&sample);
    ++family.open;
  }
  family.request = std::move(request);
}

void Scheduler::remove(Sequence& sequence) {
  pool_.release(sequence.pages);
  if (std::erase(running_, &sequence) > 0) return;
  const auto found = std::ranges::find(waiting_, &sequence);
  if (found != waiting_.end()) waiting_.erase(found);
}

void Scheduler::remove(int64_t request) {
  const auto entry = requests_.extract(request);
  if (entry.empty()) return;
  for (Sequence& sample : entry.mapped().samples) {
    if (sample.length != has_ended) remove(sample);
  }
  remove(entry.mapped().prompt);
}

void Scheduler::rebalance() {
  int64_t needed = 0;
  for (const Sequence* sequence : running_) needed += pages_for(sequence->length);
  while (needed > pool_.capacity()) {
    Sequence* youngest = running_.back();
    needed -= pages_for(youngest->length);
    pool_.release(youngest->pages);
    youngest->cached = 0;
    running_.pop_back();
    waiting_.push_front(youngest);
  }

  // With room for everyone's next page, so that a sequence is not evicted as soon as it is let in.
  const auto soon_needs = [](const Sequence* sequence) {
    return pages_for(std::min(sequence->length + schema::page_tokens, sequence->limit));
  };
  int64_t reserved = 0;
  for (const Sequence* sequence : running_) reserved += soon_needs(sequence);
  for (; !waiting_.empty(); waiting_.pop_front()) {
    reserved += soon_needs(waiting_.front());
    if (reserved > pool_.capacity()) break;
    running_.push_back(waiting_.front());
  }
}

void Scheduler::reuse_prefix(Sequence& prompt) {
  const SchedulerRequest& request = requests_.at(prompt.request).request;
  // The last token is always fed, since its output is needed.
  pool_.reuse(prompt.pages, request.prefix(prompt.length - 1));
  prompt.cached = std::ssize(prompt.pages) * schema::page_tokens;
}

ScheduledTokens Scheduler::feed(Sequence& sequence, int64_t tokens) {
  SequenceGroup& family = requests_.at(sequence.request);
  ScheduledTokens work = {sequence.request, sequence.sample, {sequence.cached, tokens}, {}, {}};
  sequence.cached += tokens;
  pool_.grow(sequence.pages, sequence.cached);
  const bool is_prompt = sequence.sample == the_prompt;
  if (!is_prompt) append_slots(family.prompt.pages, family.prompt.length, work.keys);
  append_slots(sequence.pages, sequence.cached, work.keys);
  if (is_prompt) {
    pool_.publish(sequence.pages, family.request.prefix(sequence.cached),
                  work.tokens.first / schema::page_tokens);
  }

  if (sequence.cached < sequence.length) return work;
  if (!is_prompt) {
    work.sampled = {sequence.sample, 1};
  } else if (!family.has_drawn) {
    work.sampled = {0, std::ssize(family.samples)};
    family.has_drawn = true;
  }
  work.kv_role = family.request.kv_role;
  return work;
}

ScheduledTokens Scheduler::import(Sequence& prompt) {
  // If it is evicted, it is computed here.
  requests_.at(prompt.request).request.kv_role = KvTransferRole::none;
  prompt.cached = prompt.length;
  pool_.grow(prompt.pages, prompt.length);
  ScheduledTokens work = {.request = prompt.request, .kv_role = KvTransferRole::consumer};
  append_slots(prompt.pages, prompt.length, work.keys);
  return work;
}

std::vector<ScheduledTokens> Scheduler::schedule() {
  rebalance();
  std::vector<ScheduledTokens> pass;
  const auto unfed = [](const Sequence* sequence) {
    return sequence->is_drawing ? 0 : sequence->length - sequence->cached;
  };
  int64_t load = 0;
  for (const Sequence* sequence : running_) load += sequence->is_drawing ? 1 : unfed(sequence);
  int64_t room = std::min(pass_tokens_, ceil_div(load, in_flight_));
  // In order, so a sample is reached only once its prompt is whole.
  for (Sequence* sequence : running_) {
    if (room > 0 && sequence->sample == the_prompt && sequence->cached == 0) {
      if (requests_.at(sequence->request).request.kv_role == KvTransferRole::consumer) {
        pass.push_back(import(*sequence));
        continue;
      }
      reuse_prefix(*sequence);
    }
    const int64_t tokens = std::min(room, unfed(sequence));
    if (tokens > 0) pass.push_back(feed(*sequence, tokens));
    room -= tokens;
  }
  for (const ScheduledTokens& work : pass) {
    for (int64_t sample = work.sampled.first; sample < work.sampled.end(); ++sample) {
      requests_.at(work.request).samples[sample].is_drawing = true;
    }
    if (work.kv_role == KvTransferRole::producer) remove(work.request);
  }
  return pass;
}

bool Scheduler::update_from_output(int64_t request, int64_t sample, bool ends, int64_t given) {
  SequenceGroup& family = requests_.at(request);
  Sequence& sequence = family.samples[sample];
  sequence.is_drawing = false;
  sequence.length = ends ? has_ended : sequence.length + 1 + given;
  if (!ends) return false;
  remove(sequence);
  if (--family.open > 0) return false;
  remove(request);
  return true;
}

}  // namespace rollmesh::generate
