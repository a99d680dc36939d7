#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "schema/rollout.h"

namespace rollmesh::generate {

// Returns the text of each list of tokens, including special tokens.
using Detokenizer =
    std::function<std::vector<std::string>(const std::vector<std::vector<schema::TokenId>>&)>;

// Advances a matcher, which follows one sample through a grammar, by the sample's new tokens.
struct MatcherStep {
  int64_t matcher = 0;
  std::vector<schema::TokenId> tokens;
  // These two are set only in a matcher's first step.
  std::string grammar = {};
  std::vector<schema::TokenId> end_ids = {};
};

// Forgets the matchers in `released`, carries out the steps, and writes the ids that each matcher
// allows next to its row of `bitmaps`. Returns whether each matcher has failed, in which case it
// allows only end ids.
using AdvanceMatchers =
    std::function<std::vector<bool>(const std::vector<int64_t>& released,
                                    const std::vector<MatcherStep>&, const at::Tensor& bitmaps)>;

// What generation needs of a tokenizer: `detokenize` for stop strings, and `open_matchers` for
// grammars. The latter returns a new, empty set of matchers for a vocabulary of that size.
struct Tokenizer {
  Detokenizer detokenize;
  std::function<AdvanceMatchers(int64_t vocabulary)> open_matchers;
};

}  // namespace rollmesh::generate
