#pragma once

#include "flow/task.h"
#include "spec/plan.h"
#include "train/packer.h"

namespace rollmesh::train {

// Passes each `group` on with a frozen model's log-probabilities of its tokens.
class ReferenceCall final : public flow::Task {
 public:
  ReferenceCall(const model::Decoder& decoder, const spec::Layout& layout,
                const model::Distribution& distribution)
      : decoder_(decoder), head_(decoder, distribution), layout_(layout) {}

  void fire(flow::Ports& ports) override;

 private:
  void score(const MicroBatch& batch, const flow::Ports& ports) const;

  const model::Decoder& decoder_;
  model::Head head_;
  spec::Layout layout_;
};

}  // namespace rollmesh::train
