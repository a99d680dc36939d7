#pragma once

#include "plan/hardware.h"
#include "spec/shard.h"

// How long one replica of a model takes over a pass, and its replicas over an update.
namespace rollmesh::plan {

// The tokens that go through the model together.
struct Pass {
  double tokens = 0;
  double pairs = 0;   // of a query and a key that it sees
  double cached = 0;  // keys that are read from the KV cache
  double scored = 0;  // tokens that go through the head
};

// Stages that are alike. One worker's part of them stands for the others'.
struct Stages {
  spec::Shard shard;
  int64_t first = 0;
  int64_t count = 1;
};

// With that many layers on each, or if none are given as the engine deals them out.
std::vector<Stages> list_stages(const spec::Model& model, int64_t pp, int64_t tp,
                                const std::vector<int64_t>& layers = {});

// How a framework runs a replica.
struct Style {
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
struct Transit {
  double slowest = 0;  // stage
  double total = 0;

  // For that many passes in a row.
  [[nodiscard]] double seconds(double passes, double interleave = 1) const {
    return (passes * slowest) + ((total - slowest) / interleave);
  }
};

struct Update {
  double passes = 0;
  double finish = 0;  // reducing, the optimiser and gathering
};

class Cost {
 public:
  // It keeps references to all but `rings` and `style`.
  Cost(const spec::Model& model, const std::vector<Stages>& stages, const Device& device,
       const Tuning& tuning, const Rings& rings, const Style& style);

  [[nodiscard]] Transit forward(const Pass& pass) const;
  [[nodiscard]] Update train(const Pass& pass, double passes) const;

  [[nodiscard]] const Tuning& tuning() const { return tuning_; }
  [[nodiscard]] int64_t pp() const { return pp_; }
  // How many a worker holds, and how many of those train.
  [[nodiscard]] double weights(const spec::Shard& shard) const;
  [[nodiscard]] double trained_weights(const spec::Shard& shard) const;

 private:
  struct Busy;
  enum class Way { forward, backward };

  [[nodiscard]] double traffic(double bytes) const;
  [[nodiscard]] double matmul(double rows, double inputs, double outputs) const;
  // An all-gather or a reduce-scatter.
  [[nodiscard]] double spread(double bytes, const Ring& ring) const;
  [[nodiscard]] double products(double tokens, Way way) const;
  [[nodiscard]] double attention(const Pass& pass) const;
  [[nodiscard]] Busy layer(const Pass& pass, Way way) const;
  [[nodiscard]] double head(double scored, Way way) const;
  [[nodiscard]] Busy hand_off(double tokens) const;
  [[nodiscard]] double beside(double arithmetic, double communication) const;

  const spec::Model& model_;
  const std::vector<Stages>& stages_;
  const Device& device_;
  const Tuning& tuning_;
  Rings rings_;
  Style style_;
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

}  // namespace rollmesh::plan
