#include "train/outputs.h"

#include <limits>

namespace rollmesh::train {

void Outputs::set(const Origin& origin, float output) {
  std::vector<float>& outputs = by_sample_[origin.sample];
  outputs.resize(origin.sample->tokens.size(), std::numeric_limits<float>::quiet_NaN());
  outputs[origin.index] = output;
}

spec::Scores Outputs::of(const spec::Group& group) const {
  spec::Scores scores;
  for (const spec::Sample& sample : group.samples) {
    const auto found = by_sample_.find(&sample);
    scores.push_back(found == by_sample_.end() ? std::vector<float>() : found->second);
  }
  return scores;
}

OldFields old_fields(const spec::Model& model) {
  if (model.scalar_head) return {&spec::Sample::values, &spec::Sample::old_values};
  return {&spec::Sample::log_probs, &spec::Sample::old_log_probs};
}

}  // namespace rollmesh::train
