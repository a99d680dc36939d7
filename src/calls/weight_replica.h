#pragma once

#include <deque>

#include "calls/distributed_model.h"

namespace rollmesh::calls {

// The weights that a call reads of a model. They are the model's own where the call's workers hold
// the very same shards, and otherwise a copy in the call's layout. With LoRA the base is copied
// once, and from then on only adapters move.
class WeightReplica {
 public:
  // One that `lags` is always a copy, so it can be read while the model changes.
  WeightReplica(const DistributedModel& model, const std::string& call,
                const schema::Placement& placement, bool lags = false);

  // The text of a tokenizer.json, which stop strings need.
  void add_tokenizer(const std::string& tokenizer) const;

  // Has the model offload all that the call does not read, if its layout says so.
  void offload_source() const;
  // Brings a copy up to the model's version, which must rest meanwhile. The copy has no version
  // from its first byte until every worker has its last, so a half-written one is never read.
  void sync();
  // Frees a copy, if the call's layout has `offload`. It does not wait.
  void release();
  // These two save and restore a copy that lags. Only one that has been refreshed can be read.
  [[nodiscard]] model::StateDict weights() const { return replicas_.at(0).weights(); }
  void load(const model::StateDict& weights, int64_t version);

  [[nodiscard]] const DistributedModel& model() const { return model_; }
  [[nodiscard]] const control::WorkerGroup& group() const { return group_; }
  [[nodiscard]] const schema::CallOptions& options() const { return group_.placement().options; }
  [[nodiscard]] bool is_copy() const { return movers_.has_value(); }
  // Both of what it reads, on the workers.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int64_t version() const { return movers_ ? version_.load() : model_.version(); }

 private:
  const DistributedModel& model_;
  control::WorkerGroup group_;
  std::string name_;
  std::optional<control::WorkerGroup> movers_;  // who sends or receives, if there is a copy
  std::deque<DistributedModel> replicas_;       // of a copy; each holds all the weights
  std::atomic<int64_t> version_ = model::no_version;
};

control::CommandHandlers weight_replica_handlers(WorkerState& host);

}  // namespace rollmesh::calls
