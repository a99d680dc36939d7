#pragma once

#include <map>

#include "train/packer.h"

namespace rollmesh::train {

// Those of a model's outputs that one worker has computed, by sample and token.
class TokenOutputs {
 public:
  void set(const TokenOrigin& origin, float output);
  // With NaN for a token that it lacks, and no numbers for a sample that it lacks.
  [[nodiscard]] schema::Scores of(const schema::Group& group) const;

 private:
  std::map<const schema::Sample*, std::vector<float>> by_sample_;
};

// The fields of a sample that can hold a model's outputs from before the step's first update.
struct OldFields {
  std::vector<float> schema::Sample::*
      inferred;                                  // from the sampler, or the call that values tokens
  std::vector<float> schema::Sample::* trained;  // from the model's trainer
};

OldFields old_fields(const schema::ModelSpec& model);

}  // namespace rollmesh::train
