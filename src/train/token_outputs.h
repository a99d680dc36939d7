#pragma once

#include <map>

#include "train/packer.h"

namespace rollmesh::train {

// The model outputs that one worker has computed, by sample and token.
class TokenOutputs {
 public:
  void set(const TokenOrigin& origin, float output);
  // Returns the outputs for a group. A token without an output gets NaN, and a sample without any
  // gets an empty vector.
  [[nodiscard]] schema::Scores for_group(const schema::Group& group) const;

 private:
  std::map<const schema::Sample*, std::vector<float>> by_sample_;
};

// The two fields of a sample that can hold a model's outputs from before the step's first update.
struct OldOutputFields {
  std::vector<float> schema::Sample::*
      from_inference;                                 // from the sampler, or the critic's inference
  std::vector<float> schema::Sample::* from_trainer;  // from the model's trainer
};

// Returns the value fields for a model with a scalar head, and otherwise the log-probability
// fields.
OldOutputFields old_output_fields(const schema::ModelSpec& spec);

}  // namespace rollmesh::train
