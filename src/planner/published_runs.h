#pragma once

#include "planner/cost_model.h"

// Predicts other frameworks' runs with the planner's cost model, so that the cost model can be
// fitted to published measurements and checked against them.
namespace rollmesh::planner {

// The sizes by which papers describe a dense transformer.
struct DenseSizes {
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t intermediate = 0;
  int64_t vocabulary = 0;
  bool is_gated = true;
  bool is_tied = false;
};

// A run in which all sequences have one length.
struct PublishedRun {
  DenseSizes model;
  schema::MeshShape shape;
  int64_t node_size = 8;
  int64_t batch = 1;        // sequences, over all replicas
  int64_t tokens = 1;       // the sequence length, or in generation the prompt length
  int64_t micro_batch = 1;  // sequences, in training
  ExecutionStyle style;
  int64_t new_tokens = 0;  // tokens generated per sequence; 0 for a training run
};

struct RunPrediction {
  double seconds = 0;
  double peak_bytes = 0;
  bool fits = true;
};

// Divides a run's model once, since a fit predicts the run under thousands of sets of constants.
class RunPredictor {
 public:
  RunPredictor(const PublishedRun& run, const DeviceSpec& device);

  [[nodiscard]] RunPrediction predict(const CostConstants& constants) const;

 private:
  PublishedRun run_;
  DeviceSpec device_;
  // The model without and with `CostConstants::balances_stages`.
  ShardedModel even_;
  ShardedModel balanced_;
};

}  // namespace rollmesh::planner
