#pragma once

#include <deque>
#include <map>
#include <vector>

#include "generate/page_pool.h"
#include "generate/state_pool.h"
#include "kernels/options.h"
#include "schema/parallel/placement.h"

namespace rollmesh::generate {

// A replica's role in disaggregated serving, where prefill and decode run on different replicas.
enum class KvTransferRole {
  none,
  producer,  // runs the prefill, samples the first tokens and exports the prompt's KV cache
  consumer,  // imports the prompt's KV cache and decodes
};

// The value of a sample's length once the sample has ended.
inline constexpr int64_t ended_length = -1;

// A prompt and the samples that continue it.
struct SchedulerRequest {
  int64_t id = 0;
  std::vector<schema::TokenId> prompt;
  // The length of each sample so far, or `ended_length`. Either all are 0, or none is.
  std::vector<int64_t> sample_lengths;
  int64_t max_new_tokens = 0;
  int64_t adapter = 0;  // the LoRA adapter's number, or 0 for the base model
  KvTransferRole kv_role = KvTransferRole::none;
  int64_t cache_scope = 0;  // only requests of the same scope share cached prefixes
  std::vector<schema::ImageSpan> images = {};
  bool reuses_prefix = true;  // if false, every token of the prompt is computed

  [[nodiscard]] PagePool::Prefix prefix(int64_t tokens) const {
    return {std::span(prompt).first(tokens), adapter, cache_scope, images};
  }
};

// The sample index that refers to the request's prompt.
inline constexpr int64_t prompt_index = -1;

// One sequence's part of a batch: a chunk of its prefill, or a decode step.
struct ScheduledTokens {
  int64_t request = 0;
  int64_t sample = prompt_index;
  Range tokens;             // positions in the prompt, or in the sample's own tokens
  std::vector<Range> keys;  // the KV slots from the prompt's start through the last of `tokens`
  Range sampled;            // the samples whose next token is sampled after the last of `tokens`
  // With `producer`, the prompt's KV cache is exported after the forward pass. With `consumer`, it
  // is imported before the pass, and `tokens` is empty.
  KvTransferRole kv_role = KvTransferRole::none;
  kernels::StateSlots state = {};
};

// Continuous batching with chunked prefill: decides which tokens each batch runs, and which KV
// slots they use.
//
// Sequences are served first come, first served, each prompt before its samples. When pages run
// out, the newest running sequence is preempted and later recomputed. So the oldest sequence always
// advances, and requests finish in about the order in which they arrived.
//
// If the model is recurrent, a sequence is admitted only once it can have a state slot. Samples
// start from their prompt's slot. A cached prefix can be reused only up to a state that was saved,
// so a prefill is cut into separate chunks where it saves one.
class Scheduler {
 public:
  Scheduler(const schema::CallOptions& options, int64_t pp);

  // Throws InputError if the prompt is empty, or if it and one sample could outgrow the KV cache.
  void add(SchedulerRequest request);
  // Drops a request and frees its pages at once. Batches in flight may still write to those pages,
  // which is safe because every stage runs them before any later batch.
  void remove(int64_t request);
  [[nodiscard]] int64_t pages_in_use() const { return pool_.in_use(); }
  [[nodiscard]] int64_t state_slots_in_use() const { return states_.in_use(); }

  // Returns the next batch, which can be empty while other batches are in flight. Up to `pp`
  // batches may be in flight, and the work is spread over that many. Each stage must run them in
  // order.
  std::vector<ScheduledTokens> schedule();

  // Once a sample's next token is scheduled for sampling, the sample keeps its pages but is not
  // scheduled again until it is extended. The scheduler never reads a sample's ids, so the caller
  // may extend a sample before its token is known, and pause or end it afterwards.
  //
  // Records that a sample has `length` tokens. It does nothing if that is already recorded.
  void extend_sample(int64_t request, int64_t sample, int64_t length);
  // Keeps a sample from being scheduled until it is extended further.
  void pause_sample(int64_t request, int64_t sample);
  // Frees a sample's pages. Returns whether it was the request's last unfinished sample.
  bool end_sample(int64_t request, int64_t sample);
  // Adds the pages of a request's only sample, whose ids are `tokens`, to the prefix cache. A
  // prompt that continues the sample then reuses them. It does nothing for any other sample.
  void cache_sample(int64_t request, std::span<const schema::TokenId> tokens);

 private:
  // A prompt, or one sample's own tokens. A sample also attends to its prompt's pages.
  struct Sequence {
    int64_t request = 0;
    int64_t sample = prompt_index;
    int64_t length = 0;          // the number of tokens so far
    int64_t limit = 0;           // the most tokens that it can ever have in the KV cache
    int64_t computed = 0;        // the tokens that are in the KV cache, or are scheduled to be
    bool awaits_output = false;  // its next token is being sampled, or awaits a reply
    PageTable pages = {};
    // `to` is the state slot that the sequence holds, and `from` has a prompt's state so far.
    kernels::StateSlots state = {};
    // A prompt saves its state at these two page boundaries: where it stops sharing tokens with the
    // earlier prompts, and the last one before its end. A position of 0 means none.
    std::array<int64_t, 2> save_points = {};
  };

  struct SequenceGroup {
    SchedulerRequest request;
    Sequence prompt;
    std::vector<Sequence> samples;
    int64_t unfinished = 0;    // the number of samples that have not ended
    bool has_sampled = false;  // whether the samples' first tokens have been scheduled for sampling
  };

  void preempt_and_admit();
  [[nodiscard]] bool is_recurrent() const { return states_.capacity() > 0; }
  // Whether the sequence is an only sample that overwrites its prompt's state.
  [[nodiscard]] bool shares_state_slot(const Sequence& sequence) const;
  // Whether the group has an only sample whose first tokens fill up the prompt's last page. Its own
  // pages then begin at page boundaries of the whole sequence, as the prefix cache needs.
  [[nodiscard]] bool is_contiguous(const SequenceGroup& group) const {
    return group.samples.size() == 1 && !is_recurrent();
  }
  // Frees a sequence's pages and its state slot.
  void release(Sequence& sequence);
  void remove(Sequence& sequence);
  void reuse_prefix(Sequence& prompt);
  // Returns the state slots of the sequence's next chunk.
  kernels::StateSlots advance_state(Sequence& sequence);
  ScheduledTokens schedule_tokens(Sequence& sequence, int64_t tokens);
  ScheduledTokens schedule_import(Sequence& prompt);

  int64_t max_batch_tokens_;
  int64_t max_in_flight_;
  PagePool pool_;
  StatePool states_;
  std::map<int64_t, SequenceGroup> requests_;
  std::deque<Sequence*> running_;
  std::deque<Sequence*> waiting_;
};

}  // namespace rollmesh::generate
