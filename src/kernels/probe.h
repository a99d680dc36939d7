#pragma once

#include "kernels/kernels.h"

namespace rollmesh::kernels {

// What some kernels reach on a model of a common shape, per second.
struct Speeds {
  double flops = 0;            // of products, forward and backward
  double narrow_flops = 0;     // of forward products on `narrow_tokens`
  double bandwidth = 0;        // in reading weights for one token
  double attention_flops = 0;  // forward and backward, on whole sequences
  double decoding_flops = 0;   // of attention, for one query per sequence
  double logits = 0;           // scored and differentiated, or drawn from and scored
  double weights = 0;          // that AdamW updates
};

inline constexpr int64_t narrow_tokens = 16;

// It takes about two seconds, and a few hundred megabytes that it gives back.
Speeds probe(const Kernels& kernels, bool bfloat16);

}  // namespace rollmesh::kernels
