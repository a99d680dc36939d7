#pragma once

#include "flow/task.h"
#include "model/head.h"
#include "spec/plan.h"

namespace rollmesh::train {

// Passes each `group` on with a frozen model's log-probabilities of its tokens.
class ReferenceCall final : public flow::Task {
 public:
  ReferenceCall(const model::Decoder& decoder, const spec::Layout& layout,
                const model::Distribution& distribution)
      : decoder_(decoder), head_(decoder, distribution), layout_(layout) {}

  void fire(flow::Ports& ports) override;

 private:
  const model::Decoder& decoder_;
  model::Head head_;
  spec::Layout layout_;
};

}  // namespace rollmesh::train
