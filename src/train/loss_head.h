#pragma once

#include <map>

#include "train/loss.h"
#include "train/packer.h"

namespace rollmesh::train {

// A model's output head, with what it needs to compute the outputs that a loss reads.
class LossHead {
 public:
  // `masks` holds the sampling masks that stayed on the device. `teacher` is the teacher's head,
  // which a loss with a divergence needs on the workers that have the model's head.
  LossHead(const model::Model& model, const model::Distribution& distribution, const Loss& loss,
           const model::MaskStore* masks, const model::Model* teacher);

  [[nodiscard]] const model::OutputHead& head() const { return *head_; }
  [[nodiscard]] bool needs_teacher_states() const { return teacher_.has_value(); }
  // Keeps the tensor of `schema::Group::teacher_states`. The group must stay at its address until
  // `clear`.
  void add_teacher_states(const schema::Group& group, const model::Tensor& states);
  void clear() { teacher_states_.clear(); }

  [[nodiscard]] model::HeadRequest make_request(const PackedInput& input,
                                                const model::ActivationCache::Lookup* cached) const;

 private:
  const Loss& loss_;
  std::unique_ptr<model::OutputHead> head_;
  std::optional<model::TeacherHead> teacher_;
  std::map<const schema::Sample*, model::Tensor> teacher_states_;
};

}  // namespace rollmesh::train
