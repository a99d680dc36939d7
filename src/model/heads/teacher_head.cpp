#include "model/heads/teacher_head.h"

#include <ATen/ops/logaddexp.h>

#include <cmath>

namespace rollmesh::model {
namespace {

// A chunk is compared in this many parts. A part has four to seven float32 temporaries at a time,
// for which planner::MemoryModel allows two bytes per logit of the chunk.
constexpr int64_t parts_per_chunk = 16;
// Stands for the logarithm of 0. Infinity would make a difference of two such values NaN.
constexpr float least_log_prob = -1e4F;

std::vector<int64_t> keep_below(std::vector<int64_t> ids, int64_t end) {
  std::erase_if(ids, [&](int64_t id) { return id >= end; });
  return ids;
}

// Returns KL(p || q) for each row, and its gradient with respect to the logits of p alone.
TeacherHead::Comparison kl_from(const Tensor& log_p, const Tensor& log_q) {
  const Tensor p = log_p.exp();
  const Tensor terms = (log_p - log_q).mul_(p);
  const Tensor kl = terms.sum(1);
  return {kl, terms.addcmul_(p, kl.unsqueeze(1), -1)};
}

TeacherHead::Comparison compare_log_probs(Divergence divergence, const Tensor& student,
                                          const Tensor& teacher) {
  if (divergence.kind == DivergenceKind::reverse_kl) return kl_from(student, teacher);
  const Tensor teacher_probs = teacher.exp();
  const auto teacher_kl_to = [&](const Tensor& other) {
    return (teacher - other).mul_(teacher_probs).sum(1);
  };
  if (divergence.kind == DivergenceKind::forward_kl)
    return {teacher_kl_to(student), student.exp().sub_(teacher_probs)};
  // The mixture minimises the weighted sum of both KLs, so it is a constant to the gradient.
  const double share = divergence.teacher_share;
  const Tensor mixture = at::logaddexp(student + std::log1p(-share), teacher + std::log(share));
  const auto [kl, grads] = kl_from(student, mixture);
  return {(teacher_kl_to(mixture) * share) + (kl * (1 - share)), grads.mul_(1 - share)};
}

}  // namespace

TeacherHead::TeacherHead(const Model& head, const Distribution& distribution, Divergence divergence)
    : kernels_(head.kernels()),
      projection_(head, keep_below(distribution.banned, head.spec().vocabulary())),
      temperature_(distribution.softmax_temperature()),
      divergence_(divergence) {}

Tensor TeacherHead::log_softmax(const Tensor& logits) const {
  const Tensor scaled = temperature_ == 1 ? logits : logits / temperature_;
  return scaled.log_softmax(1).clamp_min_(least_log_prob);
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
        compare_log_probs(divergence_, log_softmax(student), log_softmax(teacher));
    if (temperature_ != 1) grads.div_(temperature_);
    if (logit_cap != 0) grads.mul_(1 - (student / logit_cap).square_().clamp_max_(1));
    all.divergences.narrow(0, first, size).copy_(divergences);
    teacher.copy_(grads);
  }
  return all;
}

}  // namespace rollmesh::model
