#include "model/output_head.h"

#include "model/lm_head.h"

namespace rollmesh::model {
namespace {

kernels::WeightAndBias as_row(const kernels::Parameter& vector) {
  const auto& [value, master, grad] = vector;
  if (!value.defined()) return {};
  return {{.value = value.unsqueeze(0), .grad = grad.defined() ? grad.unsqueeze(0) : grad}};
}

// The final norm and a product with one vector. Every worker of a stage has both, and takes the
// gradient of a share of the rows.
class ScalarHead final : public OutputHead {
 public:
  explicit ScalarHead(const Decoder& decoder)
      : kernels_(decoder.kernels()),
        tp_(decoder.parallel().tp),
        norm_(norm_of(decoder.spec())),
        final_norm_(decoder.base().at(schema::Role::final_norm)),
        projection_(as_row(decoder.weights().at(schema::Role::score).weight)) {}

  [[nodiscard]] std::vector<float> score(const Tensor& hidden, std::span<const ScoredToken> targets,
                                         const ActivationCache::Lookup* /*recall*/) const override {
    if (targets.empty()) return {};
    return project(kernels_.norm(hidden.index_select(0, upload_rows(targets)), final_norm_, norm_));
  }

  [[nodiscard]] Tensor backward(const Tensor& hidden, std::span<const ScoredToken> targets,
                                const LossGrad& slope, bool /*with_entropy*/,
                                const ActivationCache::Lookup* /*recall*/) const override {
    const Tensor hidden_grad = kernels_.empty(hidden.sizes(), at::kFloat).zero_();
    const Range own = split_evenly(std::ssize(targets), tp_.size(), tp_.rank());
    if (own.size == 0) return tp_.all_reduce(hidden_grad);
    const Tensor rows = upload_rows(targets.subspan(own.first, own.size));
    const Tensor chosen = hidden.index_select(0, rows);
    const Tensor normed = kernels_.norm(chosen, final_norm_, norm_);
    std::vector<float> slopes;
    for (const float output : project(normed)) {
      slopes.push_back(slope(own.first + std::ssize(slopes), {output}).output);
    }
    const Tensor grad =
        kernels_.linear_backward(kernels_.upload(slopes).unsqueeze(1), normed, projection_);
    return tp_.all_reduce(hidden_grad.index_add_(
        0, rows, kernels_.norm_backward(grad, chosen, final_norm_, norm_, {})));
  }

 private:
  [[nodiscard]] Tensor upload_rows(std::span<const ScoredToken> targets) const {
    std::vector<int64_t> rows;
    for (const ScoredToken& target : targets) rows.push_back(target.row);
    return kernels_.upload(rows);
  }

  [[nodiscard]] std::vector<float> project(const Tensor& normed) const {
    return kernels::download<float>(kernels_.linear(normed, projection_, {}));
  }

  const kernels::Kernels& kernels_;
  const comm::ProcessGroup& tp_;
  kernels::NormOptions norm_;
  kernels::WeightAndBias final_norm_;
  kernels::WeightAndBias projection_;
};

}  // namespace

std::unique_ptr<OutputHead> make_output_head(const Decoder& decoder,
                                             const Distribution& distribution) {
  if (decoder.spec().scalar_head) return std::make_unique<ScalarHead>(decoder);
  return std::make_unique<LmHead>(decoder, distribution);
}

}  // namespace rollmesh::model
