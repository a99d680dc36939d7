#pragma once

#include <functional>
#include <span>
#include <vector>

#include "model/decoder.h"
#include "schema/sampling_mask.h"

namespace rollmesh::model {

// How logits become the probabilities that tokens are drawn from.
struct Distribution {
  float temperature = 1;  // 0 is greedy
  kernels::Truncation truncation;
  std::vector<int64_t> banned;  // ids that are never drawn
};

// A token that follows a row of the decoder's output.
struct ScoredToken {
  int64_t row;
  int64_t id;
  const schema::SamplingMask* sampling_mask;  // null if nothing was truncated
};

// What a model says of a target, or a loss's derivatives by that.
struct HeadOutput {
  float output = 0;  // its log-probability, or a scalar head's number for its row
  float entropy = 0;
};

// Either kind of head, as scoring and training see it. All the workers of a stage make each call.
class OutputHead {
 public:
  using LossGrad = std::function<HeadOutput(int64_t index, HeadOutput reading)>;

  virtual ~OutputHead() = default;

  // All the outputs, on every worker. `recall` is that of the pass, or null.
  [[nodiscard]] virtual std::vector<float> score(const Tensor& hidden,
                                                 std::span<const ScoredToken> targets,
                                                 const ActivationCache::Lookup* recall) const = 0;
  // Adds to the weights' gradients, and returns that of `hidden`. It asks `slope` about this
  // worker's share of the targets.
  [[nodiscard]] virtual Tensor backward(const Tensor& hidden, std::span<const ScoredToken> targets,
                                        const LossGrad& slope, bool with_entropy,
                                        const ActivationCache::Lookup* recall) const = 0;
};

std::unique_ptr<OutputHead> make_output_head(const Decoder& decoder,
                                             const Distribution& distribution);

}  // namespace rollmesh::model
