#pragma once

#include <deque>
#include <map>
#include <vector>

#include "generate/page_pool.h"
#include "schema/parallel/placement.h"

namespace rollmesh::generate {

// Where a prompt's keys are computed, if its samples are drawn elsewhere.
enum class KvTransferRole {
  none,
  producer,  // here, and the request ends with its samples' first tokens
  consumer,  // there
};

inline constexpr int64_t has_ended = -1;

// A prompt and the samples that continue it.
struct SchedulerRequest {
  int64_t id = 0;
  std::vector<schema::TokenId> prompt;
  std::vector<int64_t> drawn;  // each sample's tokens so far, or `has_ended`; all are 0, or none is
  int64_t max_new_tokens = 0;
  int64_t adapter = 0;  // 0 is none
  KvTransferRole kv_role = KvTransferRole::none;
  int64_t cache_scope = 0;  // only requests of the same scope reuse each other's pages

  [[nodiscard]] PagePool::Prefix prefix(int64_t tokens) const {
    return {std::span(prompt).first(tokens), adapter, cache_scope};
  }
};

inline constexpr int64_t the_prompt = -1;

// Tokens of one sequence to feed to the model.
struct ScheduledTokens {
  int64_t request = 0;
  int64_t sample = the_prompt;
  Range tokens;             // of the prompt, or of the sample's own
  std::vector<Range> keys;  // slots from position 0 to the last of those tokens
  Range sampled;            // the samples whose next token follows that last token
  // A prompt's keys leave after the pass. Or they come before it, and nothing is fed.
  KvTransferRole kv_role = KvTransferRole::none;
};

// Continuous batching: decides which tokens each pass feeds, and where their keys go.
//
// Sequences queue in order, each prompt before its samples, and the front of the queue holds pages.
// When those run out, the youngest sequence gives its pages back and is fed again later. So the
// oldest always advances, and groups finish in about the order in which they came.
class Scheduler {
 public:
  Scheduler(const schema::CallOptions& options, int64_t pp);

  // Throws InputError if the prompt and one sample could outgrow the cache.
  void add(SchedulerRequest request);
  // Passes in flight may still write to its pages, but do so before any later pass.
  void remove(int64_t request);
  [[nodiscard]] int64_t pages_in_use() const { return pool_.in_use(); }

  // The work of one pass, which may be none while others are in flight. Up to `pp` may be, and the
  // work is spread over that many. Each stage must run them in order.
  std::vector<ScheduledTokens> schedule();
  // For each token that a pass drew, with the number of `given` ones that follow it. Until then the
  // sample rests, and keeps its pages. Returns whether it ended the request's last open sample.
  bool update_from_output(int64_t request, int64_t sample, bool ends, int64_t given = 0);

 private:
  struct Sequence {
    int64_t request = 0;
    int64_t sample = the_prompt;
    int64_t length = 0;  // of the tokens that are known
    int64_t limit = 0;   // the most that it will ever feed
    int64_t cached = 0;
    bool is_drawing = false;
    PageTable pages = {};
  };

  struct SequenceGroup {
    SchedulerRequest request;
    Sequence prompt;
    std::vector<Sequence> samples;
    int64_t open = 0;
    bool has_drawn = false;
  };

  void rebalance();
  void remove(Sequence& sequence);
  void reuse_prefix(Sequence& prompt);
  ScheduledTokens feed(Sequence& sequence, int64_t tokens);
  ScheduledTokens import(Sequence& prompt);

  int64_t pass_tokens_;
  int64_t in_flight_;
  PagePool pool_;
  std::map<int64_t, SequenceGroup> requests_;
  std::deque<Sequence*> running_;
  std::deque<Sequence*> waiting_;
};

}  // namespace rollmesh::generate
