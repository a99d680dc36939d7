#include "train/reference_call.h"

#include <algorithm>

namespace rollmesh::train {

void ReferenceCall::fire(flow::Ports& ports) {
  auto group = ports.take<spec::Group>(spec::items::group);
  std::vector<spec::Sample*> samples;
  for (spec::Sample& sample : group.samples) {
    sample.reference_log_probs.assign(sample.tokens.size(), 0);
    samples.push_back(&sample);
  }
  Packer packer(layout_.micro_batch_tokens);
  for (const MicroBatch& batch : packer.add(group.prompt, samples)) score(batch, ports);
  for (const MicroBatch& batch : packer.flush()) score(batch, ports);
  ports.emit(spec::items::group, std::move(group));
}

void ReferenceCall::score(const MicroBatch& batch, const flow::Ports& ports) const {
  const model::Cache cache =
      batch.branches.empty() ? model::Cache() : decoder_.make_cache(batch.slots());
  const auto score_piece = [&](const Piece& piece) {
    ports.check_cancelled();
    const std::vector<float> log_probs =
        head_.score(decoder_.forward(piece.packed, cache), piece.targets);
    for (std::size_t target = 0; target < log_probs.size(); ++target) {
      const auto [sample, index] = piece.origins[target];
      sample->reference_log_probs[index] = log_probs[target];
    }
  };
  score_piece(batch.trunk);
  std::ranges::for_each(batch.branches, score_piece);
}

}  // namespace rollmesh::train
