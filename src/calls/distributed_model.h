#pragma once

#include "calls/worker_state.h"
#include "control/worker_group.h"
#include "model/weights/state_dict.h"

namespace rollmesh::calls {

// A model whose shards are on the workers of a group.
//
// Only the controller touches files, so workers need no shared disk. It holds a tensor at a time,
// and sends each worker what that owns of it. Replicas pass it on among themselves.
class DistributedModel {
 public:
  // With LoRA it holds the adapters alone, and `base` has the rest in the same placement.
  DistributedModel(control::WorkerPool& pool, std::string name, schema::ModelSpec model,
                   const schema::Placement& placement, bool bfloat16, bool trainable,
                   const DistributedModel* base = nullptr);
  // A handle on the shards of a copy of `original` that the workers already hold under `name`.
  DistributedModel(const DistributedModel& original, std::string name,
                   const schema::Placement& placement);

  // Frees it on the workers. Nothing works afterwards.
  void unload() const;

  // `version` is how many updates the weights have had.
  void load(const model::StateDict& weights, int64_t version);
  void add_optimizer(const train::OptimizerConfig& settings);

  // Neither waits, nor does anything unless the layout has `offload`. All that the model holds
  // leaves the workers' devices, but for the weights on those that `keep_weights`. It can still be
  // read.
  void offload(const std::vector<int64_t>& keep_weights = {}) const;
  void restore() const;

  // Each tensor is gathered when it is read, and may be a view that the next update changes.
  [[nodiscard]] model::StateDict weights() const;
  // Their names are "mean." or "square." and then a weight's. SGD has none.
  [[nodiscard]] model::StateDict moments() const;
  // `read` must have all the tensors of `moments`.
  void load_moments(const std::function<model::Tensor(const std::string&)>& read);

  // After each token of one sequence, [tokens, vocabulary], for comparison with a peer. A
  // replica must be one worker.
  [[nodiscard]] model::Tensor logits(const std::vector<int64_t>& ids) const;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const schema::ModelSpec& spec() const { return model_; }
  [[nodiscard]] const DistributedModel* base() const { return base_; }
  [[nodiscard]] bool is_bfloat16() const { return bfloat16_; }
  [[nodiscard]] const control::WorkerGroup& group() const { return group_; }
  [[nodiscard]] const train::OptimizerConfig& optimization() const { return optimization_; }
  [[nodiscard]] int64_t version() const { return version_; }
  void set_version(int64_t version) { version_ = version; }

 private:
  [[nodiscard]] std::vector<std::string> moment_names() const;
  // What each worker owns of a tensor, by its place in the mesh.
  [[nodiscard]] std::map<int64_t, schema::ParamSlices> find_owners(const model::ParamRegion& stored,
                                                                   bool with_copies) const;
  [[nodiscard]] model::StateDict gather(const std::string& state) const;
  void scatter(const std::string& state, const model::StateDict& source);

  std::string name_;
  schema::ModelSpec model_;
  control::WorkerGroup group_;
  bool bfloat16_;
  const DistributedModel* base_;
  std::multimap<int64_t, std::pair<int64_t, schema::ParamSlice>> owners_;  // by weight
  train::OptimizerConfig optimization_ = {.method = train::OptimizerKind::sgd};
  std::atomic<int64_t> version_ = 0;
};

control::CommandHandlers model_handlers(WorkerState& host);

}  // namespace rollmesh::calls
