#include "model/heads/teacher_head.h"

#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/logaddexp.h>

#include <cmath>

#include "model/modules/copies.h"

namespace rollmesh::model {
namespace {

// A chunk is compared in this many parts. A part has at most four float32 temporaries at a time,
// which is one byte per logit of the chunk. planner::MemoryModel relies on that.
constexpr int64_t parts_per_chunk = 16;
// Stands for the logarithm of 0. Infinity would make a difference of two such values NaN.
constexpr float least_log_prob = -1e4F;

std::vector<int64_t> keep_below(std::vector<int64_t> ids, int64_t end) {
  std::erase_if(ids, [&](int64_t id) { return id >= end; });
  return ids;
}

// Overwrites log p with the terms of KL(p || q), and returns p.
Tensor write_kl_terms(const kernels::Kernels& kernels, const Tensor& log_p, const Tensor& log_q) {
  Tensor p = copy_as_float32(kernels, log_p).exp_();
  log_p.sub_(log_q).mul_(p);
  return p;
}

// Returns KL(p || q) for each row, and its gradient with respect to the logits of p alone, which
// overwrites log p.
TeacherHead::Comparison kl_from(const kernels::Kernels& kernels, const Tensor& log_p,
                                const Tensor& log_q) {
  const Tensor p = write_kl_terms(kernels, log_p, log_q);
  const Tensor kl = log_p.sum(1);
  return {kl, log_p.addcmul_(p, kl.unsqueeze(1), -1)};
}

// This overwrites both models' log-probabilities.
TeacherHead::Comparison compare_log_probs(const kernels::Kernels& kernels, Divergence divergence,
                                          const Tensor& student, const Tensor& teacher) {
  if (divergence.kind == DivergenceKind::reverse_kl) return kl_from(kernels, student, teacher);
  if (divergence.kind == DivergenceKind::forward_kl) {
    const Tensor teacher_probs = write_kl_terms(kernels, teacher, student);
    return {teacher.sum(1), student.exp_().sub_(teacher_probs)};
  }
  // The mixture minimises the weighted sum of both KLs, so it is a constant to the gradient.
  const double share = divergence.teacher_share;
  Tensor mixture = copy_as_float32(kernels, student).add_(std::log1p(-share));
  at::logaddexp_out(mixture, mixture, copy_as_float32(kernels, teacher).add_(std::log(share)));
  write_kl_terms(kernels, teacher, mixture);
  const auto [kl, grads] = kl_from(kernels, student, mixture);
  return {(teacher.sum(1) * share) + (kl * (1 - share)), grads.mul_(1 - share)};
}

}  // namespace

TeacherHead::TeacherHead(const Model& head, const Distribution& distribution, Divergence divergence)
    : kernels_(head.kernels()),
      projection_(head, keep_below(distribution.banned, head.spec().vocabulary())),
      temperature_(distribution.softmax_temperature()),
      divergence_(divergence) {}

Tensor TeacherHead::log_softmax(const Tensor& logits) const {
  const bool needs_copy = temperature_ != 1 || logits.scalar_type() != at::kFloat;
  const Tensor scaled = needs_copy ? copy_as_float32(kernels_, logits).div_(temperature_) : logits;
  Tensor log_probs = kernels_.empty(logits.sizes(), at::kFloat);
  return at::_log_softmax_out(log_probs, scaled, 1, /*half_to_float=*/false)
      .clamp_min_(least_log_prob);
}

TeacherHead::Comparison TeacherHead::compare(const Tensor& states, const Tensor& logits,
                                             float logit_cap) const {
  const Tensor teacher_logits =
      projection_.gather_own_rows(projection_.project(states.to(kernels_.device(), at::kFloat)));
  const int64_t rows = logits.size(0);
  const int64_t width = std::min(logits.size(1), teacher_logits.size(1));
  // The gradients overwrite the teacher's logits.
  Comparison all = {kernels_.empty({rows}, at::kFloat), teacher_logits.narrow(1, 0, width)};
  const int64_t parts = std::min(rows, parts_per_chunk);
  for (int64_t index = 0; index < parts; ++index) {
    const auto [first, size] = split_evenly(rows, parts, index);
    const Tensor student = logits.narrow(0, first, size).narrow(1, 0, width);
    const Tensor teacher = all.grads.narrow(0, first, size);
    const auto [divergences, grads] =
        compare_log_probs(kernels_, divergence_, log_softmax(student), log_softmax(teacher));
    if (temperature_ != 1) grads.div_(temperature_);
    if (logit_cap != 0) {
      const Tensor tanh = copy_as_float32(kernels_, student).div_(logit_cap);
      grads.mul_(tanh.square_().clamp_max_(1).neg_().add_(1));
    }
    all.divergences.narrow(0, first, size).copy_(divergences);
    teacher.copy_(grads);
  }
  return all;
}

}  // namespace rollmesh::model
