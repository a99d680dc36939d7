#pragma once

#include "calls/sampler.h"
#include "flow/task.h"

namespace rollmesh::calls {

// Turns a `batch` into a `group` per prompt, each sent on as soon as its replica has completed it.
// In training it spends a `weights` credit on each batch, and the replicas keep the whole groups.
class Generate final : public flow::Task {
 public:
  // The sampler must be fresh whenever a batch begins.
  Generate(const Sampler& sampler, generate::Sampling sampling, bool for_training);

  void fire(flow::Ports& ports) override;

 private:
  [[nodiscard]] control::Future start(const spec::Batch& batch) const;

  const Sampler& sampler_;
  generate::Sampling sampling_;
  bool for_training_;
  std::optional<control::Future> groups_;  // of the current batch
  int64_t sent_ = 0;
  Stopwatch since_sent_;
};

control::Calls generate_calls(Host& host);

}  // namespace rollmesh::calls
