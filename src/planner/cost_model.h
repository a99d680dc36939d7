#pragma once

#include "planner/hardware.h"
#include "planner/sharded_model.h"

namespace rollmesh::planner {

// The size of one pass through a model.
struct PassShape {
  double tokens = 0;
  double pairs = 0;    // query-key pairs in attention
  double cached = 0;   // keys that are read from the KV cache
  double scored = 0;   // tokens that go through the head
  double resumed = 0;  // sequences whose recurrent state is read from memory and written back
};

// How a framework (Rollmesh or another) executes a model, as far as that affects its time.
struct ExecutionStyle {
  double value_bytes = 2;         // the size of a weight or an activation
  bool splits_sequences = false;  // sequence parallelism along tp, between the matmuls
  bool stores_scores = false;     // attention is not fused
  double recomputed = 0;   // the fraction of the forward pass that activation checkpointing repeats
  int sharding = 1;        // the ZeRO stage, or 0 for plain data parallelism
  int64_t interleave = 1;  // virtual pipeline stages on each worker
  bool recomputes_attention = false;  // the backward pass repeats attention, and nothing else
  // Whether each tp rank sends only its part of the residual stream to the next stage, which then
  // all-gathers the parts.
  bool scatters_sends = false;
  bool has_float32_residual = false;  // whatever `value_bytes` is
  double reused = 0;  // the fraction of the forward pass that the sampler's activations replace
  double teacher_hidden = 0;  // if above 0, the head also makes the logits of a teacher this wide
  Quantization teacher_head_format = Quantization::none;
  bool offloads_optimizer = false;  // see `schema::CallOptions`
  bool offloads_activations = false;
  // Most costs only grow if the same work is cut into more passes. With this flag, the others take
  // their least values, so that the time is a lower bound for all smaller passes too.
  bool is_optimistic = false;

  // The size of a value that stages exchange, or that tp ranks add up.
  [[nodiscard]] double residual_bytes() const { return has_float32_residual ? 4 : value_bytes; }
};

// The seconds that one pass spends in a pipeline.
struct PipelineTime {
  double slowest = 0;  // in the slowest stage
  double total = 0;    // in all stages
  double bubble = 0;   // what filling and draining the pipeline adds to consecutive passes

  [[nodiscard]] double seconds(double passes) const { return (passes * slowest) + bubble; }
};

// The seconds of one optimiser update.
struct UpdateTime {
  double passes = 0;  // forward and backward
  double finish = 0;  // reducing the gradients, the optimiser step and gathering the weights
};

// The bytes of one weight in a format, where an unquantised one takes `value_bytes`.
inline double weight_bytes(Quantization format, double value_bytes) {
  return format == Quantization::none ? value_bytes : real(block_bytes(format)) / block_values;
}

// The expected fraction of a block's experts that at least one of `tokens` tokens chooses, if all
// choices are equally likely.
double chosen_fraction(const schema::BlockFootprint& block, double tokens);

// Predicts the time of a model's passes from its blocks' footprints and the device's rates.
class CostModel {
 public:
  // The cost model keeps references to `model`, `device` and `constants`.
  CostModel(const ShardedModel& model, const DeviceSpec& device, const CostConstants& constants,
            const CollectiveGroups& groups, const ExecutionStyle& style)
      : model_(model), device_(device), constants_(constants), groups_(groups), style_(style) {}

  [[nodiscard]] PipelineTime forward(const PassShape& pass) const;
  // The time of an update in which each replica runs `passes` micro-batches of the shape `pass`.
  [[nodiscard]] UpdateTime train(const PassShape& pass, double passes) const;

  [[nodiscard]] const CostConstants& constants() const { return constants_; }
  [[nodiscard]] int64_t pp() const { return model_.pp(); }

 private:
  struct BusyTime;
  enum class Direction { forward, backward };

  // The functions below that return a `double` return seconds.
  [[nodiscard]] double memory_traffic(double bytes) const;
  [[nodiscard]] double matmul(double rows, double inputs, double outputs,
                              Quantization format = Quantization::none,
                              Direction direction = Direction::forward) const;
  // The time of one all-gather or reduce-scatter of `bytes`.
  [[nodiscard]] double collective(double bytes, const CollectiveGroup& group) const;
  // The time to add up the tp ranks' partial sums, of `bytes` each.
  [[nodiscard]] double tp_sum(double bytes) const;
  // The device's time for one layer's forward pass on no tokens.
  [[nodiscard]] double fixed_seconds(const LayerFootprint& layer) const;
  // The host's time for one layer's forward pass.
  [[nodiscard]] double launch_seconds() const;
  // The time of an all-to-all in which each worker sends `bytes` in all, to itself included.
  [[nodiscard]] double all_to_all(double bytes, const CollectiveGroup& group) const;
  // The time of a collective over the replicas on `weights` values of `bytes` each. `experts` of
  // those values are routed experts, which fewer replicas hold.
  [[nodiscard]] double over_replicas(double weights, double experts, double bytes) const;
  // The time of a block's routed experts, and of sending rows to them and back under ep.
  [[nodiscard]] double expert_matmuls(const schema::BlockFootprint& block, double tokens,
                                      Direction direction) const;
  [[nodiscard]] double expert_exchanges(const schema::BlockFootprint& block, const PassShape& pass,
                                        Direction direction) const;
  [[nodiscard]] double layer_matmuls(const LayerFootprint& layer, double tokens,
                                     Direction direction) const;
  [[nodiscard]] double attention(const schema::BlockFootprint& block, const PassShape& pass) const;
  // The time to exchange a block's keys and values, or their gradients, under cp.
  [[nodiscard]] double key_exchange(const schema::BlockFootprint& block, const PassShape& pass,
                                    Direction direction) const;
  // The time of the optimiser's step on `weights` values.
  [[nodiscard]] double optimizer_step(double weights) const;
  [[nodiscard]] double recurrence(const schema::BlockFootprint& block, const PassShape& pass) const;
  [[nodiscard]] double head(double scored, Direction direction) const;
  // The time of arithmetic that overlaps with dp communication: the longer of the two, plus the
  // fraction `dp_exposed` of the shorter.
  [[nodiscard]] double overlapped(double arithmetic, double communication) const;

  [[nodiscard]] BusyTime layer(const LayerFootprint& layer, const PassShape& pass,
                               Direction direction) const;
  // The time of one layer of each of `ShardedModel::layer_kinds`.
  [[nodiscard]] std::vector<BusyTime> layer_kinds(const PassShape& pass, Direction direction) const;
  [[nodiscard]] static BusyTime stage_layers(const StageGroup& stage,
                                             const std::vector<BusyTime>& kinds);
  [[nodiscard]] BusyTime send_to_next_stage(double tokens) const;
  // Adds a group of stages, each of which takes `seconds` for a pass.
  void add_stages(PipelineTime& time, const StageGroup& stage, double seconds) const;

  const ShardedModel& model_;
  const DeviceSpec& device_;
  const CostConstants& constants_;
  CollectiveGroups groups_;
  ExecutionStyle style_;
};

}  // namespace rollmesh::planner
