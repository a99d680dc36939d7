#pragma once

#include "model/heads/sampler.h"

// The changes to logits that precede top-k and top-p. Each works in place on float32 logits with a
// row for each request, and does nothing if no request asks for it.
namespace rollmesh::model {

void apply_repetition_penalties(const kernels::Kernels& kernels, const Tensor& logits,
                                std::span<const SampleRequest> requests);
void add_biases(const kernels::Kernels& kernels, const Tensor& logits,
                std::span<const SampleRequest> requests);
void keep_allowed_ids(const kernels::Kernels& kernels, const Tensor& logits,
                      std::span<const SampleRequest> requests);
void apply_min_p(const kernels::Kernels& kernels, const Tensor& logits,
                 std::span<const Distribution* const> distributions);

}  // namespace rollmesh::model
