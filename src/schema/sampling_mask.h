#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/integers.h"
#include "base/json.h"

namespace rollmesh::schema {

// The token ids that a grammar, min-p, top-k and top-p kept when a token was sampled. They are
// stored as a list or as a bitmap, whichever is smaller, since top-p may keep two ids or nearly
// all. `kernels::PackedMasks` defines both forms.
struct SamplingMask {
  // The place of a mask's words in the `model::MaskStore` of the workers that sampled the token.
  struct Stored {
    int64_t version = 0;  // of the weights that sampled it, which identifies the store
    Range words;

    bool operator==(const Stored&) const = default;
  };

  std::vector<std::int32_t> words;  // empty if the mask is `stored`
  std::optional<Stored> stored = {};

  bool operator==(const SamplingMask&) const = default;
};

// The serialized form is binary: the mask's words or its place, followed by a byte that is 1 for a
// place.
void to_json(Json& to, const SamplingMask& from);
void from_json(const Json& from, SamplingMask& to);

// The size of the `model::MaskStore` for a step that samples at most `tokens` tokens. The limit
// holds 256 ids for each of 262,144 tokens.
int64_t mask_store_bytes(int64_t tokens, int64_t vocabulary);

}  // namespace rollmesh::schema
