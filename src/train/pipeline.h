#pragma once

#include "train/packer.h"

namespace rollmesh::train {

// The residual stream of each of a micro-batch's pieces, or its gradient.
using Residuals = std::vector<model::Tensor>;

// What one worker does with the micro-batches of a pipeline, which it knows by their numbers.
struct PipelineStage {
  // Asked before each one, on the stage that has the embedding.
  std::function<bool(int64_t index)> has_batch;
  std::function<const MicroBatch&(int64_t index)> batch;
  std::function<Residuals(int64_t index, Residuals streams)> forward;
  // Null for scoring. The last stage gets what its `forward` returned.
  std::function<Residuals(int64_t index, Residuals grads)> backward;
};

// The most micro-batches that have gone forward through a worker's stage and not yet back.
int64_t count_in_flight(const model::ParallelContext& team);

// An answer for `PipelineStage::has_batch`, which is false once the command is cancelled. Replicas
// that are `in_step` all go on while any of them has more.
bool should_continue(const model::Model& decoder, bool has_more, bool in_step);

// All of a replica's workers call it, and it takes micro-batches through their stages until there
// are no more. After a stage's first `count_in_flight`, one goes back for each that goes forward.
void run_pipeline(const model::Model& decoder, const PipelineStage& stage);

}  // namespace rollmesh::train
