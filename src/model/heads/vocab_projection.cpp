#include "model/heads/vocab_projection.h"

#include "model/modules/copies.h"
#include "model/modules/slices.h"

namespace rollmesh::model {

VocabProjection::VocabProjection(const Model& model, const std::vector<int64_t>& banned)
    : kernels_(model.kernels()),
      tp_(model.parallel().tp),
      logit_scale_(static_cast<float>(model.spec().architecture->logit_scale)),
      logit_cap_(static_cast<float>(model.spec().architecture->logit_cap)),
      final_norm_(model.spec().architecture->final_norm, model.module_context(),
                  /*feeds_matmul=*/logit_scale_ == 1),
      projection_(model.module_context().find_weight_and_bias(model.spec().head_module())),
      trainable_tokens_(model.adapter().head_tokens()),
      banned_(kernels_.upload(banned)) {
  for (int64_t rank = 0; rank < tp_.size(); ++rank)
    widths_.push_back(model.spec().vocabulary_dim().values({rank, tp_.size()}).size);
}

Tensor VocabProjection::normalize(const Tensor& hidden) const {
  const Tensor normed = final_norm_.forward(hidden);
  return logit_scale_ == 1 ? normed : normed * logit_scale_;
}

Tensor VocabProjection::normalize_backward(const Tensor& grad, const Tensor& hidden) const {
  return final_norm_.backward(logit_scale_ == 1 ? grad : grad.to(at::kFloat) * logit_scale_,
                              hidden);
}

Tensor VocabProjection::project(const Tensor& normed) const {
  Tensor logits = kernels_.linear(normed, projection_, {});
  trainable_tokens_.project(normed, logits);
  return logits;
}

Tensor VocabProjection::gather_own_rows(Tensor logits) const {
  if (tp_.size() > 1) {
    std::vector<Tensor> parts;
    std::vector<schema::Shape> shapes;
    for (int64_t rank = 0; rank < tp_.size(); ++rank) {
      parts.push_back(rows_of(logits, split_evenly(logits.size(0), tp_.size(), rank)));
      shapes.push_back({own_rows(logits.size(0)).size, widths_[rank]});
    }
    logits = concatenate(kernels_, tp_.all_to_all(std::move(parts), shapes), 1);
  }
  if (logit_cap_ != 0) kernels_.cap_logits(logits, logit_cap_);
  return logits.index_fill_(1, banned_, masked_logit);
}

Tensor VocabProjection::backward(const Tensor& grad, const Tensor& normed) const {
  if (tp_.size() == 1) return trainable_tokens_.project_backward(grad, normed, projection_);
  std::vector<schema::Shape> shapes;
  for (int64_t rank = 0; rank < tp_.size(); ++rank)
    shapes.push_back({split_evenly(normed.size(0), tp_.size(), rank).size, widths_[tp_.rank()]});
  return trainable_tokens_.project_backward(
      concatenate(kernels_, tp_.all_to_all(grad.split_with_sizes(widths_, 1), shapes), 0), normed,
      projection_);
}

Tensor VocabProjection::all_gather_rows(const Tensor& own, int64_t rows) const {
  if (tp_.size() == 1) return own;
  std::vector<schema::Shape> shapes;
  for (int64_t rank = 0; rank < tp_.size(); ++rank)
    shapes.push_back({split_evenly(rows, tp_.size(), rank).size, own.size(1)});
  // An all-to-all, unlike an all-gather, allows the ranks' shares to differ in size.
  return concatenate(kernels_, tp_.all_to_all(std::vector(tp_.size(), own), shapes), 0);
}

Tensor sequence_logits(const Model& model, const std::vector<int64_t>& ids) {
  TORCH_CHECK(model.shard().tp.size == 1 && model.shard().ep.size == 1, "the model must be whole");
  const Range all = {0, std::ssize(ids)};
  // The batch has one segment, whose queries and KV cache slots are both all of the tokens.
  const ForwardContext context = model.make_context({ids, {{all, {all}}}});
  const VocabProjection projection(model, {});
  const Tensor hidden = model.forward(context, model.embed(context), {}, nullptr);
  return projection.gather_own_rows(projection.project(projection.normalize(hidden)));
}

}  // namespace rollmesh::model
