#pragma once

#include <functional>
#include <span>
#include <vector>

#include "model/heads/mask_store.h"
#include "model/model.h"

namespace rollmesh::model {

// How logits become the probabilities that tokens are sampled from.
struct Distribution {
  float temperature = 1;  // 0 means greedy decoding
  kernels::Truncation truncation;
  std::vector<int64_t> banned;  // ids that are never sampled
  // Before top-k and top-p, ids below this share of the likeliest id's probability are excluded.
  float min_p = 0;

  // Greedy decoding is top-k with a k of 1, at a temperature of 1.
  [[nodiscard]] float softmax_temperature() const { return temperature > 0 ? temperature : 1; }
  [[nodiscard]] kernels::Truncation effective_truncation() const {
    return temperature > 0 ? truncation : kernels::Truncation{.top_k = 1};
  }
  // Whether the ids that can be sampled depend on the logits.
  [[nodiscard]] bool is_truncated() const { return min_p > 0 || effective_truncation().is_on(); }
};

// A token to be scored. `row` is the row of the residual stream that predicts it.
struct ScoredToken {
  int64_t row;
  int64_t id;
  const schema::SamplingMask* sampling_mask;  // null if every id could be sampled
  float temperature = 0;  // the one that it was sampled at, or 0 for the head's own
};

// A head's outputs for one token, or a loss's gradients with respect to those. All but `output` are
// 0 unless the `HeadRequest` asks for them.
struct HeadOutput {
  float output = 0;  // the token's log-probability, or a scalar head's number for its row
  float entropy = 0;
  float divergence = 0;  // between the model's distribution and a teacher's
  float is_top = 0;      // 1 if no token is likelier; it has no gradient
};

class TeacherHead;

// What a head is given for one pass besides its tokens, and which outputs it computes.
struct HeadRequest {
  // `Tape::cached`, from which the head may take the sampler's logits, or null.
  const ActivationCache::Lookup* cached = nullptr;
  bool with_entropy = false;
  bool with_is_top = false;
  const TeacherHead* teacher = nullptr;
  Tensor teacher_states = {};  // the input of `teacher` for each token, in host memory
};

// A language-model head or a scalar head, as scoring and training use it. All ranks of the tp group
// must call `score` and `backward` together.
class OutputHead {
 public:
  // Returns the loss's gradients with respect to the outputs of the token with that index.
  using LossGrad = std::function<HeadOutput(int64_t index, HeadOutput outputs)>;

  virtual ~OutputHead() = default;

  // Returns every token's outputs, on every rank.
  [[nodiscard]] virtual std::vector<HeadOutput> score(const Tensor& hidden,
                                                      std::span<const ScoredToken> tokens,
                                                      const HeadRequest& request) const = 0;
  // Adds to the weights' gradients, and returns the gradient of `hidden`. Each rank calls
  // `loss_grad` for its own share of the tokens.
  [[nodiscard]] virtual Tensor backward(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                        const LossGrad& loss_grad,
                                        const HeadRequest& request) const = 0;
};

// `masks` holds the sampling masks that stayed on the device. It must outlive the head, or be null.
std::unique_ptr<OutputHead> make_output_head(const Model& model, const Distribution& distribution,
                                             const MaskStore* masks = nullptr);

// Collects one field of each item, as in `list_field(tokens, &ScoredToken::row)`.
template <class Item, class Field>
std::vector<Field> list_field(std::span<const Item> items, Field Item::* field) {
  std::vector<Field> values;
  for (const Item& item : items) values.push_back(item.*field);
  return values;
}

}  // namespace rollmesh::model
