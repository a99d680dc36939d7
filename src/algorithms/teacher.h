#pragma once

#include "calls/weight_replica.h"

namespace rollmesh::algorithms {

// The two parts of a teacher in distillation. Only hidden states travel between them.
struct Teacher {
  calls::WeightReplica* body;
  // `schema::head_of` the teacher, on the last stage of the call that compares the student with it.
  const calls::DistributedModel* head;
};

}  // namespace rollmesh::algorithms
