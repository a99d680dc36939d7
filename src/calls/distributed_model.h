#pragma once

#include <set>

#include "calls/worker_state.h"
#include "control/worker_group.h"
#include "model/weights/state_dict.h"

namespace rollmesh::calls {

// The controller's handle on a model that is sharded over a group of workers.
//
// Loading fills only the slices that each worker owns (see `load_tensors`). Data-parallel replicas
// then all-gather the rest.
class DistributedModel {
 public:
  // Allocates the shards on the workers. With LoRA, this model holds only the adapters, and `base`
  // holds the frozen weights in the same placement.
  DistributedModel(control::WorkerPool& pool, std::string name, schema::ModelSpec spec,
                   const schema::Placement& placement, bool bfloat16, bool trainable,
                   const DistributedModel* base = nullptr);
  // Refers to a copy of `original` that the workers already hold under `name`, and that is not
  // sharded over dp. It allocates nothing.
  DistributedModel(const DistributedModel& original, std::string name,
                   const schema::Placement& placement);

  // Frees the model's weights on the workers. The model cannot be used afterwards.
  void unload() const;

  // Loads `weights` onto the workers. `version` is the number of updates that they have had.
  // Returns the ranks that could not read some file themselves. Throws InputError if the weights do
  // not match the model (see `schema::match_checkpoint`).
  std::set<int64_t> load(const model::StateDict& weights, int64_t version,
                         const CancelCheck& check = {});
  void add_optimizer(const train::OptimizerConfig& settings);

  // `offload` moves the weights, gradients and optimiser state off the devices, and `restore`
  // brings them back. The workers whose ranks are in `keep_weights` keep their weights on the
  // device. `weights` and `moments` can still read an offloaded model.
  //
  // `offload` and `restore` return without waiting, and do nothing unless the placement has the
  // `offload` option.
  void offload(const std::vector<int64_t>& keep_weights = {}) const;
  void restore() const;

  // Returns a lazy state dict, which gathers each tensor from the workers when it is read. A tensor
  // may be a view that the next update changes. The names are in the format that was last loaded.
  [[nodiscard]] model::StateDict weights() const;
  // Returns Adam's moments as a lazy state dict, with the keys "mean.<weight>" and
  // "square.<weight>". It is empty for SGD.
  [[nodiscard]] model::StateDict moments() const;
  // Restores Adam's moments. `stored` must have the keys and shapes of `moments()`.
  void load_moments(const model::StateDict& stored, const CancelCheck& check = {}) const;

  // Returns the logits of one sequence, [tokens, vocabulary], for comparison with another
  // implementation. It needs a tp, a pp and an ep of 1.
  [[nodiscard]] model::Tensor logits(const std::vector<int64_t>& ids) const;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const schema::ModelSpec& spec() const { return spec_; }
  [[nodiscard]] const DistributedModel* base() const { return base_; }
  [[nodiscard]] bool is_bfloat16() const { return bfloat16_; }
  [[nodiscard]] const control::WorkerGroup& group() const { return group_; }
  [[nodiscard]] const train::OptimizerConfig& optimizer_config() const { return optimizer_config_; }
  [[nodiscard]] int64_t version() const { return version_; }
  void set_version(int64_t version) { version_ = version; }

 private:
  void list_slices();
  [[nodiscard]] std::vector<std::string> moment_names() const;
  // Returns the workers' slices of one of the checkpoint's tensors, in the weights or in a moment.
  // Without `with_copies`, a slice that several workers hold is listed only once.
  [[nodiscard]] model::HeldTensor find_slices(const std::string& tensor, const std::string& state,
                                              bool with_copies) const;
  // Returns a lazy state dict of the weights or of a moment, with `prefix` before each name.
  [[nodiscard]] model::StateDict held_state(const std::string& state,
                                            const std::string& prefix) const;

  std::string name_;
  schema::ModelSpec spec_;
  control::WorkerGroup group_;
  bool bfloat16_;
  const DistributedModel* base_;
  bool is_sharded_ = true;  // whether each replica owns only a part of its shard
  schema::CheckpointFormat format_ = schema::CheckpointFormat::original;
  // The slices of each of the checkpoint's tensors, by the rank that owns them. Those that a lower
  // rank holds too are in `copies_`.
  using SliceTable = std::map<std::string, std::map<int64_t, std::vector<model::HeldSlice>>>;
  SliceTable slices_;
  SliceTable copies_;
  // The default is SGD, so that a model without an optimiser has no moments.
  train::OptimizerConfig optimizer_config_ = {.method = train::OptimizerKind::sgd};
  std::atomic<int64_t> version_ = 0;
};

// Includes the handlers that load, save and checksum files.
control::CommandHandlers model_handlers(WorkerState& state);

}  // namespace rollmesh::calls
