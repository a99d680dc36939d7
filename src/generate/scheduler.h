#pragma once

#include <deque>
#include <map>
#include <vector>

#include "generate/pages.h"
#include "spec/plan.h"

namespace rollmesh::generate {

// Where a prompt's keys are computed, if its samples are drawn elsewhere.
enum class Handover {
  none,
  exports,  // here, and the request ends with its samples' first tokens
  imports,  // there
};

inline constexpr int64_t has_ended = -1;

// A prompt and the samples that continue it.
struct Request {
  int64_t id = 0;
  std::vector<spec::Token> prompt;
  std::vector<int64_t> drawn;  // each sample's tokens so far, or `has_ended`; all are 0, or none is
  int64_t max_new_tokens = 0;
  int64_t adapter = 0;  // 0 is none
  Handover handover = Handover::none;
  int64_t cache_scope = 0;  // only requests of the same scope reuse each other's pages

  [[nodiscard]] PagePool::Text prefix(int64_t tokens) const {
    return {std::span(prompt).first(tokens), adapter, cache_scope};
  }
};

inline constexpr int64_t the_prompt = -1;

// Tokens of one sequence to feed to the model.
struct Work {
  int64_t request = 0;
  int64_t sample = the_prompt;
  Range tokens;             // of the prompt, or of the sample's own
  std::vector<Range> keys;  // slots from position 0 to the last of those tokens
  Range draws;              // the samples whose next token follows that last token
  // A prompt's keys leave after the pass. Or they come before it, and nothing is fed.
  Handover handover = Handover::none;
};

// Continuous batching: decides which tokens each pass feeds, and where their keys go.
//
// Sequences queue in order, each prompt before its samples, and the front of the queue holds pages.
// When those run out, the youngest sequence gives its pages back and is fed again later. So the
// oldest always advances, and groups finish in about the order in which they came.
class Scheduler {
 public:
  explicit Scheduler(const spec::Layout& layout);

  // Throws InputError if the prompt and one sample could outgrow the cache.
  void add(Request request);
  // Passes in flight may still write to its pages, but do so before any later pass.
  void remove(int64_t request);
  [[nodiscard]] int64_t pages_in_use() const { return pool_.in_use(); }

  // The work of one pass, which may be none while others are in flight. Up to `pp` may be, and the
  // work is spread over that many. Each stage must run them in order.
  std::vector<Work> next();
  // For each token that a pass drew, with the number of `given` ones that follow it. Until then the
  // sample rests, and keeps its pages. Returns whether it ended the request's last open sample.
  bool report(int64_t request, int64_t sample, bool ends, int64_t given = 0);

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

  struct Family {
    Request request;
    Sequence prompt;
    std::vector<Sequence> samples;
    int64_t open = 0;
    bool has_drawn = false;
  };

  void rebalance();
  void remove(Sequence& sequence);
  void reuse_prefix(Sequence& prompt);
  Work feed(Sequence& sequence, int64_t tokens);
  Work import(Sequence& prompt);

  int64_t pass_tokens_;
  int64_t in_flight_;
  PagePool pool_;
  std::map<int64_t, Family> requests_;
  std::deque<Sequence*> running_;
  std::deque<Sequence*> waiting_;
};

}  // namespace rollmesh::generate
