#include "train/token_outputs.h"

#include <limits>

namespace rollmesh::train {

void TokenOutputs::set(const TokenOrigin& origin, float output) {
  std::vector<float>& outputs = by_sample_[origin.sample];
  outputs.resize(origin.sample->tokens.size(), std::numeric_limits<float>::quiet_NaN());
  outputs[origin.index] = output;
}

schema::Scores TokenOutputs::for_group(const schema::Group& group) const {
  schema::Scores scores;
  for (const schema::Sample& sample : group.samples) {
    const auto found = by_sample_.find(&sample);
    scores.push_back(found == by_sample_.end() ? std::vector<float>() : found->second);
  }
  return scores;
}

OldOutputFields old_output_fields(const schema::ModelSpec& spec) {
  if (spec.scalar_head) return {&schema::Sample::values, &schema::Sample::old_values};
  return {&schema::Sample::log_probs, &schema::Sample::old_log_probs};
}

}  // namespace rollmesh::train
