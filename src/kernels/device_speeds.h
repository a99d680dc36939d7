#pragma once

#include "kernels/kernels.h"

namespace rollmesh::kernels {

// The measured throughput of the main kernels on shapes typical of a transformer, for the planner.
// Every rate is per second.
struct DeviceSpeeds {
  double flops = 0;            // FLOPs of linear layers, forward and backward, on `wide_tokens`
  double narrow_flops = 0;     // FLOPs of linear layers, forward only, on `narrow_tokens`
  double bandwidth = 0;        // bytes of weights that linear layers read for a single token
  double attention_flops = 0;  // FLOPs of attention, forward and backward, on whole sequences
  double decoding_flops = 0;   // FLOPs of attention with one query per sequence
  double logits = 0;           // logits through `log_probs`, forward and backward
  double weights = 0;          // parameters through the gradient norm and an AdamW step
  double host_link = 0;        // bytes between a GPU and pinned host memory; 0 on a CPU
  // How many times faster a forward linear layer is on `wide_tokens` if its weights are quantised.
  // A GPU multiplies them in floating point, and is not measured.
  double int8_speedup = 1;
  double int4_speedup = 1;
  // The shapes on which the linear layers were measured, which depend on the device.
  double wide_tokens = 0;
  double narrow_tokens = 0;
  double inputs = 0;
  double outputs = 0;
};

// Benchmarks `kernels` for two or three seconds. The memory used is freed afterwards: a few hundred
// megabytes on a CPU, and about two gigabytes on a GPU.
DeviceSpeeds measure_speeds(const Kernels& kernels, bool bfloat16);

}  // namespace rollmesh::kernels
