#pragma once

#include "planner/cost_model.h"

// Runs of other frameworks, with sequences of one length, on the cost model that plans ours.
namespace rollmesh::planner {

struct PublishedRun {
  schema::ModelSpec model;
  schema::CallOptions layout;  // its dp, pp and tp
  int64_t node_size = 8;
  int64_t batch = 1;   // sequences, over all replicas
  int64_t tokens = 1;  // of each, or of its prompt
  // For training:
  int64_t micro_batch = 1;
  ExecutionStyle style;
  // Above 0, it generates this many.
  int64_t new_tokens = 0;
};

struct RunPrediction {
  double seconds = 0;
  double peak_bytes = 0;
  bool fits = true;
};

RunPrediction predict_run(const PublishedRun& run, const DeviceSpec& device,
                          const CostConstants& tuning);

}  // namespace rollmesh::planner
