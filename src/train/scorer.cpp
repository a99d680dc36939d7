#include "train/scorer.h"

#include <algorithm>

#include "train/pipeline.h"

namespace rollmesh::train {

void score_reference(const model::Decoder& decoder, const spec::Layout& layout,
                     const model::Distribution& distribution, spec::Group& group) {
  std::vector<spec::Sample*> samples;
  for (spec::Sample& sample : group.samples) {
    sample.reference_log_probs.assign(sample.tokens.size(), 0);
    samples.push_back(&sample);
  }
  Packer packer(layout.micro_batch_tokens, 1);
  std::vector<MicroBatch> batches = packer.add(group.prompt, samples);
  std::ranges::move(packer.flush(), std::back_inserter(batches));

  const model::Head head(decoder, distribution);
  model::Cache cache;
  const auto forward = [&](int64_t index, Streams streams) {
    const MicroBatch& batch = batches.at(index);
    if (batch.has_prompt()) cache = decoder.make_cache(batch.shared_slots);
    for (std::size_t at = 0; at < streams.size(); ++at) {
      const Piece& piece = *batch.forward[at];
      streams[at] = decoder.forward(decoder.make_pass(piece.packed), streams[at], cache);
      if (!decoder.shard().has_head) continue;
      const std::vector<float> log_probs = head.score(streams[at], piece.targets);
      for (std::size_t target = 0; target < log_probs.size(); ++target) {
        const auto [sample, token] = piece.origins[target];
        sample->reference_log_probs[token] = log_probs[target];
      }
    }
    return streams;
  };
  run_pipeline(decoder,
               {.has_batch =
                    [&](int64_t index) {
                      return index < std::ssize(batches) && !decoder.team().is_cancelled();
                    },
                .batch = [&](int64_t index) -> const MicroBatch& { return batches.at(index); },
                .forward = forward});
}

}  // namespace rollmesh::train
