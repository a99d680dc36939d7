#pragma once

#include <optional>
#include <span>

#include "generate/scheduler_output.h"
#include "generate/serving_hooks.h"
#include "schema/parallel/placement.h"

namespace rollmesh::generate {

// Runs scheduled batches through one pipeline stage, and owns that stage's KV cache. It launches
// the device's work and does not wait for it.
class ModelRunner {
 public:
  // `activations` and `hooks` may be null. Adapter number n is `adapters[n - 1]`.
  ModelRunner(const model::Model& model, const schema::CallOptions& options,
              model::ActivationCache* activations, ServingHooks* hooks,
              std::span<const model::Adapter* const> adapters);
  ModelRunner(const ModelRunner&) = delete;
  ModelRunner& operator=(const ModelRunner&) = delete;

  // Returns the first stage's input for a batch, on the last stage. `sampled_ids` is the tensor
  // that the batch's pending tokens refer to, and is undefined if it has none. The input is that
  // tensor, or the embedded tokens if a tied embedding keeps the first stage from embedding them.
  [[nodiscard]] model::Tensor make_first_input(const SchedulerOutput& scheduled,
                                               const model::Tensor& sampled_ids) const;
  // Runs this stage's KV imports, layers and KV exports. `input` is the result of the previous
  // stage, or of `make_first_input`. Returns the residual stream, which is undefined if the batch
  // has no tokens. It must be called for every batch, in order.
  [[nodiscard]] model::Tensor execute(const SchedulerOutput& scheduled, const model::Tensor& input);

 private:
  // A batch that has rows in the activation cache, but whose keys must wait for its pending ids.
  struct UnkeyedBatch {
    model::PackedBatch packed;
    std::vector<SchedulerOutput::PendingToken> pending;
    Range cache_rows;
  };

  [[nodiscard]] model::ForwardContext make_context(const SchedulerOutput& scheduled,
                                                   const model::Tensor& sampled_ids) const;
  // Gives the batch its rows of the activation cache, and adds the keys that are known by now.
  void update_activation_cache(const SchedulerOutput& scheduled);

  const model::Model& model_;
  model::ActivationCache* activations_;
  ServingHooks* hooks_;
  std::span<const model::Adapter* const> adapters_;
  model::KvCache cache_;
  model::Model::CachedForward forward_;
  std::optional<UnkeyedBatch> unkeyed_;
};

}  // namespace rollmesh::generate
