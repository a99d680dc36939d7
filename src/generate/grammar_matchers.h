#pragma once

#include <map>
#include <span>

#include "generate/sampling_params.h"
#include "generate/tokenizer.h"

namespace rollmesh::generate {

// Finds the ids that grammars allow as their samples' next tokens. A sample gets a matcher when it
// first needs one, which then reads the sample's newest turn. A resumed sample therefore needs no
// other state than its tokens.
class GrammarMatchers {
 public:
  using Key = std::pair<int64_t, int64_t>;  // a request's id, and a sample's index in it

  struct Query {
    Key key;
    const schema::Sample* sample;
    const SamplingParams* sampling;
  };

  GrammarMatchers(const Tokenizer& tokenizer, int64_t vocabulary)
      : open_(tokenizer.open_matchers), vocabulary_(vocabulary) {}

  // Returns a bitmap for each query, as `kernels::bitmap_words` defines it. They stay valid until
  // the next call.
  std::vector<std::span<const int32_t>> find_allowed(const std::vector<Query>& queries);
  // Whether the grammar was too complex to follow, so that the sample has been made to end early.
  [[nodiscard]] bool has_failed(Key key) const;
  // Forgets a sample's matcher, if it has one.
  void release(Key key);

 private:
  struct Matcher {
    int64_t number = 0;
    int64_t length = 0;  // of the sample, when the matcher last read it
    bool has_failed = false;
  };

  decltype(Tokenizer::open_matchers) open_;
  int64_t vocabulary_;
  AdvanceMatchers advance_;
  std::map<Key, Matcher> matchers_;
  int64_t next_number_ = 0;
  std::vector<int64_t> released_;
  at::Tensor bitmaps_;
};

}  // namespace rollmesh::generate
