#pragma once

#include <memory>

#include "calls/distributed_model.h"

namespace rollmesh::calls {

// A model's weights as one call, such as generation, reads them. If the call's workers already hold
// the same shards, the call uses the model's own weights. Otherwise it uses a copy that `sync`
// reshards into the call's placement. With LoRA, the base is copied once and each sync moves only
// the adapters.
class WeightReplica {
 public:
  // `may_be_stale` forces a copy, so that the call can read old weights while the model trains.
  WeightReplica(const DistributedModel& model, const std::string& call,
                const schema::Placement& placement, bool may_be_stale = false);

  // Gives the workers the contents of a tokenizer.json, which stop strings and grammars need.
  void add_tokenizer(const std::string& tokenizer) const;

  // Offloads everything of the source model that this call does not read, if the model's placement
  // has the `offload` option.
  void offload_source() const;
  // Reshards the model's current weights into the copy, if there is one. The model must not be
  // updated meanwhile. The workers mark the copy as having no version until all of them have
  // received everything, so a half-written copy is never read.
  void sync();
  // Frees the copy without waiting, if the call's placement has the `offload` option. The next
  // `sync` allocates it again.
  void release();
  // Frees the copy for good, with its copy of any LoRA base, so that the call can get a replica in
  // another placement. This replica cannot be used afterwards.
  void unload() const;
  // `weights` and `load` save and restore a stale copy for a checkpoint. `weights` needs an earlier
  // `sync` or `load`.
  [[nodiscard]] model::StateDict weights() const;
  void load(const model::StateDict& weights, int64_t version, const CancelCheck& check = {});

  [[nodiscard]] const DistributedModel& model() const { return model_; }
  [[nodiscard]] const control::WorkerGroup& group() const { return group_; }
  [[nodiscard]] const schema::CallOptions& options() const { return group_.placement().options; }
  [[nodiscard]] bool is_copy() const { return reshard_group_.has_value(); }
  // `name` is the key in `WorkerState::models` of the weights that the call reads, and `version` is
  // their number of updates.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int64_t version() const {
    return reshard_group_ ? version_.load() : model_.version();
  }

 private:
  const DistributedModel& model_;
  control::WorkerGroup group_;
  std::string name_;
  // The workers that send or receive in `sync`. It is empty if there is no copy.
  std::optional<control::WorkerGroup> reshard_group_;
  std::unique_ptr<DistributedModel> copy_;  // null if there is no copy
  std::unique_ptr<WeightReplica> base_;     // null unless there is a copy of a model with a base
  std::atomic<int64_t> version_ = model::no_version;
};

control::CommandHandlers weight_replica_handlers(WorkerState& state);

}  // namespace rollmesh::calls
