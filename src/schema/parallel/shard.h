#pragma once

#include <vector>

#include "schema/model/model_spec.h"
#include "schema/parallel/device_mesh.h"

namespace rollmesh::schema {

// The part of a model that one worker of a replica holds and computes.
struct Shard {
  Range layers;
  Coordinate tp;
  // A tied embedding lives on the last stage, with the head, so that there is only one copy.
  bool has_embedding = true;
  bool has_head = true;
  Coordinate ep = {};  // decides which routed experts the shard holds

  // Whether the shard's pipeline stage has the weights of that site.
  [[nodiscard]] bool has(ParamSite site) const;
};

// The shard of one tensor-parallel rank on each of `pp` stages, where `pp` is at most `max_pp`.
// The layers are assigned so as to balance the stages' FLOPs. The head's FLOPs count too,
// so the last stage may get no layer.
std::vector<Shard> list_stage_shards(const ModelSpec& model, int64_t pp, Coordinate tp,
                                     Coordinate ep = {});

Shard find_shard(const ModelSpec& model, const DeviceMesh& mesh, int64_t worker);

// The blocks of all the shard's layers, in order.
std::vector<const BlockSpec*> list_blocks(const ModelSpec& model, const Shard& shard);

}  // namespace rollmesh::schema
