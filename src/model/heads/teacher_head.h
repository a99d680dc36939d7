#pragma once

#include "model/heads/vocab_projection.h"

namespace rollmesh::model {

enum class DivergenceKind {
  reverse_kl,  // KL(student || teacher)
  forward_kl,  // KL(teacher || student)
  jensen_shannon,
};

struct Divergence {
  DivergenceKind kind = DivergenceKind::reverse_kl;
  double teacher_share = 0.5;  // of the mixture in the generalised Jensen-Shannon divergence
};

// Compares a student's logits with a teacher's, over the whole vocabulary. It runs on the student's
// workers, and makes the teacher's logits from the teacher's hidden states a chunk at a time.
class TeacherHead {
 public:
  // `head` is a `schema::head_of` the teacher, with the student's tp. Both models' distributions
  // have the temperature and the banned ids of `distribution`, but not its truncation.
  TeacherHead(const Model& head, const Distribution& distribution, Divergence divergence);

  struct Comparison {
    Tensor divergences;  // one for each row of the logits
    // Each row's gradient with respect to the student's uncapped logits. If the student's
    // vocabulary is padded further than the teacher's, the extra columns are left out.
    Tensor grads;
  };
  // `states` are all rows of a chunk, and `logits` the student's for this tp rank's share of those.
  // All tp ranks must call this together.
  [[nodiscard]] Comparison compare(const Tensor& states, const Tensor& logits,
                                   float logit_cap) const;

 private:
  [[nodiscard]] Tensor log_softmax(const Tensor& logits) const;

  const kernels::Kernels& kernels_;
  VocabProjection projection_;
  float temperature_;
  Divergence divergence_;
};

}  // namespace rollmesh::model
