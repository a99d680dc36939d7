#include "train/loss_head.h"

#include <ATen/ops/cat.h>

namespace rollmesh::train {

LossHead::LossHead(const model::Model& model, const model::Distribution& distribution,
                   const Loss& loss, const model::MaskStore* masks, const model::Model* teacher)
    : loss_(loss), head_(model::make_output_head(model, distribution, masks)) {
  const std::optional<model::Divergence> divergence = loss.divergence();
  if (!divergence || !model.shard().has_head) return;
  if (teacher == nullptr) throw std::logic_error("the teacher's head is not loaded");
  teacher_.emplace(*teacher, distribution, *divergence);
}

void LossHead::add_teacher_states(const schema::Group& group, const model::Tensor& states) {
  int64_t first = 0;
  for (const schema::Sample& sample : group.samples) {
    teacher_states_[&sample] = states.narrow(0, first, std::ssize(sample.tokens));
    first += std::ssize(sample.tokens);
  }
}

model::HeadRequest LossHead::make_request(const PackedInput& input,
                                          const model::ActivationCache::Lookup* cached) const {
  model::HeadRequest request = {cached, loss_.reads_entropy(), loss_.reads_is_top()};
  if (!teacher_ || input.origins.empty()) return request;
  std::vector<std::pair<const schema::Sample*, Range>> runs;  // of consecutive tokens
  for (const auto& [sample, index] : input.origins) {
    if (runs.empty() || runs.back().first != sample || runs.back().second.end() != index)
      runs.emplace_back(sample, Range{index, 0});
    ++runs.back().second.size;
  }
  std::vector<model::Tensor> parts;
  for (const auto& [sample, tokens] : runs)
    parts.push_back(teacher_states_.at(sample).narrow(0, tokens.first, tokens.size));
  request.teacher = &*teacher_;
  request.teacher_states = at::cat(parts);
  return request;
}

}  // namespace rollmesh::train
