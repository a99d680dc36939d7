#pragma once

#include "planner/hardware.h"
#include "planner/sharded_model.h"

namespace rollmesh::planner {

// The size of one pass through a model.
struct PassShape {
  double tokens = 0;
  double pairs = 0;   // of a query and a key that it attends to
  double cached = 0;  // keys that are read from the KV cache
  double scored = 0;  // tokens that go through the head
};

// How a framework, this one or another, runs a replica.
struct ExecutionStyle {
  double value_bytes = 2;
  bool splits_sequences = false;  // sequence parallelism along tp, between the matmuls
  bool stores_scores = false;     // attention is not fused
  // The share of the forward pass that the backward pass repeats. Below 0, it is the share that is
  // skipped because the sampler's activations are reused.
  double recomputed = 0;
  int sharding = 1;                   // the ZeRO stage
  int64_t interleave = 1;             // virtual pipeline stages on each worker
  bool has_float32_residual = false;  // between stages, whatever `value_bytes` is
};

// The seconds that one pass spends in a pipeline.
struct PipelineTime {
  double slowest = 0;  // in the slowest stage
  double total = 0;    // in all stages

  // The time for that many passes in a row, with the pipeline's bubble.
  [[nodiscard]] double seconds(double passes, double interleave = 1) const {
    return (passes * slowest) + ((total - slowest) / interleave);
  }
};

// The seconds of one optimiser update.
struct UpdateTime {
  double passes = 0;  // forward and backward
  double finish = 0;  // reducing the gradients, the optimiser step and gathering the weights
};

// Predicts the time of a model's passes from its blocks' footprints and the device's rates.
class CostModel {
 public:
  // It keeps references to `model`, `device` and `constants`.
  CostModel(const ShardedModel& model, const DeviceSpec& device, const CostConstants& constants,
            const CollectiveGroups& groups, const ExecutionStyle& style)
      : model_(model), device_(device), constants_(constants), groups_(groups), style_(style) {}

  [[nodiscard]] PipelineTime forward(const PassShape& pass) const;
  // One update on each replica, made of `passes` micro-batches.
  [[nodiscard]] UpdateTime train(const PassShape& pass, double passes) const;

  [[nodiscard]] const CostConstants& constants() const { return constants_; }
  [[nodiscard]] int64_t pp() const { return model_.pp(); }

 private:
  struct BusyTime;
  enum class Direction { forward, backward };

  // Each of these returns seconds.
  [[nodiscard]] double memory_traffic(double bytes) const;
  [[nodiscard]] double matmul(double rows, double inputs, double outputs) const;
  // An all-gather or a reduce-scatter.
  [[nodiscard]] double collective(double bytes, const CollectiveGroup& group) const;
  [[nodiscard]] double layer_matmuls(const LayerFootprint& layer, double tokens,
                                     Direction direction) const;
  [[nodiscard]] double attention(const schema::BlockFootprint& block, const PassShape& pass) const;
  [[nodiscard]] double head(double scored, Direction direction) const;
  // Arithmetic with dp communication beside it, which hides only a part of the shorter one.
  [[nodiscard]] double overlapped(double arithmetic, double communication) const;

  [[nodiscard]] BusyTime layer(const LayerFootprint& layer, const PassShape& pass,
                               Direction direction) const;
  // For each of the model's kinds of layer.
  [[nodiscard]] std::vector<BusyTime> layer_kinds(const PassShape& pass, Direction direction) const;
  [[nodiscard]] static BusyTime stage_layers(const StageGroup& stage,
                                             const std::vector<BusyTime>& kinds);
  [[nodiscard]] BusyTime send_to_next_stage(double tokens) const;

  const ShardedModel& model_;
  const DeviceSpec& device_;
  const CostConstants& constants_;
  CollectiveGroups groups_;
  ExecutionStyle style_;
};

}  // namespace rollmesh::planner
