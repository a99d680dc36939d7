#include "generate/scheduler.h"

#include <algorithm>

#include "base/error.h"

namespace rollmesh::generate {

Scheduler::Scheduler(const spec::Layout& layout)
    : pass_tokens_(layout.micro_batch_tokens),
      in_flight_(layout.pp),
      pool_(layout.cache_tokens / spec::page_tokens) {}

void Scheduler::add(const Request& request) {
  // A sample's last token is never fed.
  const int64_t fed = request.max_new_tokens - 1;
  if (request.prompt_tokens == 0) throw InputError("a prompt has no tokens. Give it some text.");
  if (pages_for(request.prompt_tokens) + pages_for(fed) > pool_.capacity()) {
    throw InputError(concat("a prompt of ", request.prompt_tokens, " tokens and ",
                            request.max_new_tokens, " new ones do not fit a KV cache of ",
                            pool_.capacity() * spec::page_tokens,
                            " tokens. Raise placement.generate.cache_tokens."));
  }
  Family& family = requests_[request.id];
  family.prompt = {
      .request = request.id, .length = request.prompt_tokens, .limit = request.prompt_tokens};
  for (int64_t sample = 0; sample < request.samples; ++sample) {
    family.samples.push_back({.request = request.id, .sample = sample, .limit = fed});
  }
  family.open = request.samples;
  waiting_.push_back(&family.prompt);
  for (Sequence& sample : family.samples) waiting_.push_back(&sample);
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
    return pages_for(std::min(sequence->length + spec::page_tokens, sequence->limit));
  };
  int64_t reserved = 0;
  for (const Sequence* sequence : running_) reserved += soon_needs(sequence);
  for (; !waiting_.empty(); waiting_.pop_front()) {
    reserved += soon_needs(waiting_.front());
    if (reserved > pool_.capacity()) break;
    running_.push_back(waiting_.front());
  }
}

Work Scheduler::feed(Sequence& sequence, int64_t tokens) {
  Family& family = requests_.at(sequence.request);
  Work work = {sequence.request, sequence.sample, {sequence.cached, tokens}, {}, {}};
  sequence.cached += tokens;
  pool_.grow(sequence.pages, sequence.cached);
  const bool is_prompt = sequence.sample == the_prompt;
  if (!is_prompt) append_slots(family.prompt.pages, family.prompt.length, work.keys);
  append_slots(sequence.pages, sequence.cached, work.keys);

  if (sequence.cached < sequence.length) return work;
  if (!is_prompt) {
    work.draws = {sequence.sample, 1};
  } else if (!family.has_drawn) {
    work.draws = {0, std::ssize(family.samples)};
    family.has_drawn = true;
  }
  return work;
}

std::vector<Work> Scheduler::next() {
  rebalance();
  std::vector<Work> pass;
  const auto unfed = [](const Sequence* sequence) {
    return sequence->is_drawing ? 0 : sequence->length - sequence->cached;
  };
  int64_t load = 0;
  for (const Sequence* sequence : running_) load += sequence->is_drawing ? 1 : unfed(sequence);
  int64_t room = std::min(pass_tokens_, divide_up(load, in_flight_));
  // In order, so a sample is reached only once its prompt is whole.
  for (Sequence* sequence : running_) {
    const int64_t tokens = std::min(room, unfed(sequence));
    if (tokens > 0) pass.push_back(feed(*sequence, tokens));
    room -= tokens;
  }
  for (const Work& work : pass) {
    for (int64_t sample = work.draws.first; sample < work.draws.end(); ++sample) {
      requests_.at(work.request).samples[sample].is_drawing = true;
    }
  }
  return pass;
}

bool Scheduler::report(int64_t request, int64_t sample, bool ends, int64_t given) {
  const auto remove = [&](Sequence& sequence) {
    pool_.release(sequence.pages);
    if (std::erase(running_, &sequence) == 0)
      waiting_.erase(std::ranges::find(waiting_, &sequence));
  };
  Family& family = requests_.at(request);
  family.samples[sample].is_drawing = false;
  family.samples[sample].length += 1 + given;
  if (!ends) return false;
  remove(family.samples[sample]);
  if (--family.open > 0) return false;
  remove(family.prompt);
  requests_.erase(request);
  return true;
}

}  // namespace rollmesh::generate
