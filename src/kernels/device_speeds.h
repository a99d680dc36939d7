#pragma once

#include "kernels/kernels.h"

namespace rollmesh::kernels {

// What some kernels reach on a model of a common shape, per second.
struct DeviceSpeeds {
  double flops = 0;            // of products on `wide_tokens`, forward and backward
  double narrow_flops = 0;     // of forward products on `narrow_tokens`
  double bandwidth = 0;        // in reading weights for one token
  double attention_flops = 0;  // forward and backward, on whole sequences
  double decoding_flops = 0;   // of attention, for one query per sequence
  double logits = 0;           // scored and differentiated, or drawn from and scored
  double weights = 0;          // that AdamW updates
  double host_link = 0;        // bytes between a GPU and pinned host memory; 0 on a CPU
  // The shapes of the products, which depend on the device:
  double wide_tokens = 0;
  double narrow_tokens = 0;
  double inputs = 0;
  double outputs = 0;
};

// It takes about two seconds, and gives back its memory: a few hundred megabytes on a CPU, and
// about two gigabytes on a GPU.
DeviceSpeeds measure_speeds(const Kernels& kernels, bool bfloat16);

}  // namespace rollmesh::kernels
