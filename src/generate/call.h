#pragma once

#include <deque>

#include "flow/task.h"
#include "generate/generator.h"

namespace rollmesh::generate {

// Turns a `batch` into a `group` per prompt, each sent on as soon as it is complete. In training it
// spends a `weights` credit on each batch.
class GenerateCall final : public flow::Task {
 public:
  GenerateCall(const model::Decoder& decoder, const spec::Layout& layout, Sampling sampling,
               bool for_training)
      : generator_(decoder, layout, std::move(sampling), for_training),
        for_training_(for_training) {}

  void fire(flow::Ports& ports) override;

 private:
  Generator generator_;
  bool for_training_;
  std::deque<spec::Group> done_;
  int64_t unsent_ = 0;  // groups of the current batch
  double seconds_ = 0;  // spent since the last group was sent
};

}  // namespace rollmesh::generate
