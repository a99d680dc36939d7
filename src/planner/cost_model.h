#pragma once

#include "planner/hardware.h"
#include "schema/parallel/shard.h"

// How long one replica of a model takes over a pass, and its replicas over an update.
namespace rollmesh::planner {

// The tokens that go through the model together.
struct PassShape {
  double tokens = 0;
  double pairs = 0;   // of a query and a key that it sees
  double cached = 0;  // keys that are read from the KV cache
  double scored = 0;  // tokens that go through the head
};

// Stages that are alike. One worker's part of them stands for the others'.
struct StageGroup {
  schema::Shard shard;
  int64_t first = 0;
  int64_t count = 1;
};

// With that many layers on each, or if none are given as the engine deals them out.
std::vector<StageGroup> list_stages(const schema::ModelSpec& model, int64_t pp, int64_t tp,
                                    const std::vector<int64_t>& layers = {});

// How a framework runs a replica.
struct ExecutionStyle {
  double value_bytes = 2;
  bool splits_sequences = false;  // along tp, between the products
  bool stores_scores = false;     // attention is not fused
  // The share of the forward pass that the backward pass repeats or, below 0, that is not run.
  double recomputed = 0;
  int sharding = 1;                   // ZeRO's stage
  int64_t interleave = 1;             // pieces of the model per stage
  bool has_float32_residual = false;  // between stages, whatever `value_bytes` is
};

// A pass through a pipeline.
struct PipelineTime {
  double slowest = 0;  // stage
  double total = 0;

  // For that many passes in a row.
  [[nodiscard]] double seconds(double passes, double interleave = 1) const {
    return (passes * slowest) + ((total - slowest) / interleave);
  }
};

struct UpdateTime {
  double passes = 0;
  double finish = 0;  // reducing, the optimiser and gathering
};

class CostModel {
 public:
  // It keeps references to all but `rings` and `style`.
  CostModel(const schema::ModelSpec& model, const std::vector<StageGroup>& stages,
            const DeviceSpec& device, const CostConstants& tuning, const CollectiveGroups& rings,
            const ExecutionStyle& style);

  [[nodiscard]] PipelineTime forward(const PassShape& pass) const;
  [[nodiscard]] UpdateTime train(const PassShape& pass, double passes) const;

  [[nodiscard]] const CostConstants& tuning() const { return tuning_; }
  [[nodiscard]] int64_t pp() const { return pp_; }
  // How many a worker holds, and how many of those train.
  [[nodiscard]] double weights(const schema::Shard& shard) const;
  [[nodiscard]] double trained_weights(const schema::Shard& shard) const;

 private:
  struct BusyTime;
  enum class Direction { forward, backward };

  [[nodiscard]] double traffic(double bytes) const;
  [[nodiscard]] double matmul(double rows, double inputs, double outputs) const;
  // An all-gather or a reduce-scatter.
  [[nodiscard]] double spread(double bytes, const CollectiveGroup& ring) const;
  [[nodiscard]] double products(double tokens, Direction way) const;
  [[nodiscard]] double attention(const PassShape& pass) const;
  [[nodiscard]] BusyTime layer(const PassShape& pass, Direction way) const;
  [[nodiscard]] double head(double scored, Direction way) const;
  [[nodiscard]] BusyTime hand_off(double tokens) const;
  [[nodiscard]] double beside(double arithmetic, double communication) const;

  const schema::ModelSpec& model_;
  const std::vector<StageGroup>& stages_;
  const DeviceSpec& device_;
  const CostConstants& tuning_;
  CollectiveGroups rings_;
  ExecutionStyle style_;
  int64_t pp_;
  // One worker's widths:
  double hidden_;
  double heads_;
  double queries_;
  double keys_;
  double intermediate_;
  double mlp_in_;
  double outputs_;  // of the head
};

}  // namespace rollmesh::planner
