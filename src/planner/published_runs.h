#pragma once

#include "planner/cost_model.h"

// Predicts other frameworks' runs with the cost model that plans ours, so that the model can be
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
  int64_t tokens = 1;       // of each sequence, or of its prompt
  int64_t micro_batch = 1;  // sequences, in training
  ExecutionStyle style;
  int64_t new_tokens = 0;  // above 0, the run generates this many and does not train
};

struct RunPrediction {
  double seconds = 0;
  double peak_bytes = 0;
  bool fits = true;
};

RunPrediction predict_run(const PublishedRun& run, const DeviceSpec& device,
                          const CostConstants& constants);

}  // namespace rollmesh::planner
