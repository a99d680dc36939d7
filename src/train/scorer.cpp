#include "train/scorer.h"

#include <algorithm>

namespace rollmesh::train {
namespace {

void score(const model::Decoder& decoder, const model::Head& head, const MicroBatch& batch,
           const Check& check) {
  const model::Cache cache =
      batch.branches.empty() ? model::Cache() : decoder.make_cache(batch.slots());
  const auto score_piece = [&](const Piece& piece) {
    check();
    const std::vector<float> log_probs =
        head.score(decoder.forward(piece.packed, cache), piece.targets);
    for (std::size_t target = 0; target < log_probs.size(); ++target) {
      const auto [sample, index] = piece.origins[target];
      sample->reference_log_probs[index] = log_probs[target];
    }
  };
  score_piece(batch.trunk);
  std::ranges::for_each(batch.branches, score_piece);
}

}  // namespace

void score_reference(const model::Decoder& decoder, const spec::Layout& layout,
                     const model::Distribution& distribution, spec::Group& group,
                     const Check& check) {
  std::vector<spec::Sample*> samples;
  for (spec::Sample& sample : group.samples) {
    sample.reference_log_probs.assign(sample.tokens.size(), 0);
    samples.push_back(&sample);
  }
  const model::Head head(decoder, distribution);
  Packer packer(layout.micro_batch_tokens);
  for (const MicroBatch& batch : packer.add(group.prompt, samples))
    score(decoder, head, batch, check);
  for (const MicroBatch& batch : packer.flush()) score(decoder, head, batch, check);
}

}  // namespace rollmesh::train
