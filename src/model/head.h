#pragma once

#include <functional>
#include <span>
#include <vector>

#include "model/decoder.h"
#include "spec/kept_set.h"

namespace rollmesh::model {

// How logits become the probabilities that tokens are drawn from.
struct Distribution {
  float temperature = 1;  // 0 is greedy
  kernels::Truncation truncation;
  std::vector<int64_t> banned;  // ids that are never drawn
};

// A token to draw after a row of the decoder's output, with its number in [0, 1).
struct Draw {
  int64_t row;
  double uniform;
};

struct Drawn {
  std::vector<int64_t> ids;
  std::vector<float> log_probs;
  std::vector<spec::KeptSet> kept;  // if asked for, and there is truncation
};

// A token that follows a row of the decoder's output.
struct Target {
  int64_t row;
  int64_t id;
  const spec::KeptSet* kept;  // null if nothing was truncated
};

// The final norm, the projection to the vocabulary and the softmax. Logits exist only for the rows
// that are asked about, a chunk at a time.
//
// A stage's workers each project a chunk to their part of the vocabulary, and then swap parts so
// that each has whole rows for its share of the chunk. So the softmax, top-k and top-p are those of
// one worker.
class Head {
 public:
  // The loss's derivative by the log-probability of the target at `index`.
  using Slope = std::function<float(int64_t index, float log_prob)>;

  Head(const Decoder& decoder, const Distribution& distribution);

  // Of this worker's share of the rows.
  [[nodiscard]] Tensor logits(const Tensor& hidden) const;
  // Each returns all the results, on every worker.
  [[nodiscard]] Drawn draw(const Tensor& hidden, std::span<const Draw> draws, bool keep_sets) const;
  [[nodiscard]] std::vector<float> score(const Tensor& hidden,
                                         std::span<const Target> targets) const;

  // Scores a chunk and differentiates it while its logits exist. Adds to the weights' gradients,
  // and returns that of `hidden`. It asks `slope` about this worker's share of the targets.
  [[nodiscard]] Tensor backward(const Tensor& hidden, std::span<const Target> targets,
                                const Slope& slope) const;

 private:
  struct Scored;

  [[nodiscard]] Range own_rows(int64_t rows) const { return share(rows, tp_.size(), tp_.index()); }
  [[nodiscard]] Tensor project(const Tensor& normed) const;
  [[nodiscard]] Tensor project_backward(const Tensor& grad, const Tensor& normed) const;
  [[nodiscard]] Drawn draw_rows(const Tensor& scores, std::span<const Draw> draws,
                                bool keep_sets) const;
  [[nodiscard]] Scored score_chunk(const Tensor& hidden, std::span<const Target> targets) const;

  const kernels::Kernels& kernels_;
  const comm::Collectives& tp_;
  std::vector<int64_t> widths_;  // of the workers' parts of the vocabulary
  kernels::Norm norm_;
  kernels::Affine final_norm_;
  kernels::Affine projection_;
  float temperature_;
  kernels::Truncation truncation_;
  Tensor banned_;
};

// The logits after each token of one sequence, [tokens, vocabulary], for comparison with a peer.
// The decoder must be whole.
Tensor sequence_logits(const Decoder& decoder, const std::vector<int64_t>& ids);

}  // namespace rollmesh::model
