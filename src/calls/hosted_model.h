#pragma once

#include "calls/host.h"
#include "control/worker_group.h"
#include "model/source.h"

namespace rollmesh::calls {

// A model with a replica on each worker of a group.
//
// Only the controller touches files, so workers need no shared disk. It sends each value to the one
// replica that owns it, and they pass it on among themselves.
class HostedModel {
 public:
  HostedModel(control::Pool& pool, std::string name, spec::Model model,
              const spec::Placement& placement, bool bfloat16, bool trainable);

  // `version` is how many updates the weights have had.
  void load(const model::Source& weights, int64_t version);
  void add_optimizer(const train::Optimization& settings);
  // The text of a tokenizer.json, which stop strings need.
  void add_tokenizer(const std::string& tokenizer);

  // Each tensor is gathered when it is read, and may be a view that the next update changes.
  [[nodiscard]] model::Source weights() const;
  // Their names are "mean." or "square." and then a weight's. SGD has none.
  [[nodiscard]] model::Source moments() const;
  // `read` must have all the tensors of `moments`.
  void load_moments(const std::function<model::Tensor(const std::string&)>& read);

  // After each token of one sequence, [tokens, vocabulary], for comparison with a peer.
  [[nodiscard]] model::Tensor logits(const std::vector<int64_t>& ids) const;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const control::WorkerGroup& group() const { return group_; }
  [[nodiscard]] const train::Optimization& optimization() const { return optimization_; }
  [[nodiscard]] int64_t version() const { return version_; }
  void set_version(int64_t version) { version_ = version; }

 private:
  [[nodiscard]] std::vector<std::string> moment_names() const;
  [[nodiscard]] model::Source gather(const std::string& state) const;
  void scatter(const std::string& state, const model::Source& source);

  std::string name_;
  spec::Model model_;
  control::WorkerGroup group_;
  spec::Partition partition_;
  train::Optimization optimization_ = {.method = train::Method::sgd};
  std::atomic<int64_t> version_ = 0;
};

control::Calls model_calls(Host& host);

}  // namespace rollmesh::calls
