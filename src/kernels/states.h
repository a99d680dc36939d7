#pragma once

#include <c10/util/FunctionRef.h>

#include "kernels/kernels.h"

namespace rollmesh::kernels {

// The backward pass of a range of `StateMetadata::segments`, which lie in one wave. It reads the
// gradients of the states that they end in, and writes the gradient of each one's starting state to
// `initial_grads`, [heads, segments, width].
using SegmentsBackward = c10::function_ref<void(Range segments, const Tensor& initial_grads)>;

// Runs a recurrent operation's backward pass, last wave first. After each call of `backward`, it
// zeroes the slots of `state_grad` that the segments end in, and adds to those that they start
// from, in a fixed order. That sums the gradients of a prompt's samples into the prompt's.
void run_waves_backward(const Kernels& kernels, const StateMetadata& metadata,
                        const Tensor& state_grad, SegmentsBackward backward);

}  // namespace rollmesh::kernels
