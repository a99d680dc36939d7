#pragma once

#include "calls/hosted_model.h"

namespace rollmesh::calls {

// The weights that generation reads. They are the model's own where its workers hold the very same
// shards, and otherwise a copy in generation's layout.
class Sampler {
 public:
  Sampler(const HostedModel& model, const spec::Placement& placement);

  // The text of a tokenizer.json, which stop strings need.
  void add_tokenizer(const std::string& tokenizer) const;

  // Has the model offload all that generation does not read, if its layout says so.
  void make_room() const;
  // Brings a copy up to the model's version, which must rest meanwhile. The copy has no version
  // from its first byte until every worker has its last, so a half-written one never samples.
  void refresh();
  // Frees a copy, if generation's layout has `offload`. It does not wait.
  void release();

  [[nodiscard]] const HostedModel& model() const { return model_; }
  [[nodiscard]] const control::WorkerGroup& group() const { return group_; }
  // Of what it reads, on the workers.
  [[nodiscard]] const std::string& name() const { return name_; }

 private:
  const HostedModel& model_;
  control::WorkerGroup group_;
  std::string name_;
  std::optional<control::WorkerGroup> movers_;  // who sends or receives, if there is a copy
  std::atomic<int64_t> version_ = model::no_version;
};

control::Calls sampler_calls(Host& host);

}  // namespace rollmesh::calls
