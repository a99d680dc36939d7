#pragma once

#include "schema/model/model_spec.h"
#include "schema/parallel/placement.h"

namespace rollmesh::schema {

// The part of a model that one worker of a replica holds and computes.
struct Shard {
  Range layers;
  Range heads;
  Range kv_heads;
  Range intermediate;
  Range vocabulary;
  // A tied embedding stays with the head, on the last stage, so there is only one of it.
  bool has_embedding = true;
  bool has_head = true;
  bool is_split = false;   // its stage has other workers
  bool leads = true;       // it is the first of them, and alone holds what is added only once
  bool shares_kv = false;  // its stage has more workers than KV heads
  bool leads_kv = true;    // it is the first that holds its KV heads
};

// The most workers that a stage can have.
int64_t max_tp(const ModelSpec& model);

// The layers of a stage. The slowest stage is as fast as it can be, with the head counted as the
// layers that it costs, so the last may have none. `pp` is at most the number of layers.
Range stage_layers(const ModelSpec& model, int64_t pp, int64_t stage);

// That of the worker at `index` along tp. Nothing has to divide evenly.
Shard find_shard(const ModelSpec& model, const CallOptions& layout, int64_t stage, int64_t index);
Shard find_shard(const ModelSpec& model, const Placement& placement, int64_t worker);

// The inputs of the two matrices whose products a stage sums, counted from a shard's first. They
// are cut wherever one of `tps` cuts them. Under each of those, the leaves' products then are the
// same bits, and so is their sum in order.
struct ReductionChunks {
  std::vector<Range> attention;
  std::vector<Range> mlp;
};

ReductionChunks find_reduction_chunks(const ModelSpec& model, const Shard& shard,
                                      const std::vector<int64_t>& tps);

// The smaller model that a shard computes.
ModelSpec narrow(const ModelSpec& model, const Shard& shard);

}  // namespace rollmesh::schema
