#include "train/reference_call.h"

#include <algorithm>

#include "train/packer.h"

namespace rollmesh::train {

void ReferenceCall::fire(flow::Ports& ports) {
  auto group = ports.take<spec::Group>(spec::items::group);
  std::vector<spec::Sample*> samples;
  for (spec::Sample& sample : group.samples) {
    sample.reference_log_probs.assign(sample.tokens.size(), 0);
    samples.push_back(&sample);
  }
  Packer packer(layout_.micro_batch_tokens);
  std::vector<MicroBatch> batches = packer.add(group.prompt, samples);
  std::ranges::move(packer.flush(), std::back_inserter(batches));
  for (const MicroBatch& batch : batches) {
    ports.check_cancelled();
    const std::vector<float> log_probs = head_.score(decoder_.forward(batch.packed), batch.targets);
    for (std::size_t target = 0; target < log_probs.size(); ++target) {
      const auto [sample, index] = batch.origins[target];
      sample->reference_log_probs[index] = log_probs[target];
    }
  }
  ports.emit(spec::items::group, std::move(group));
}

}  // namespace rollmesh::train
