#include "train/scorer.h"

#include <algorithm>

#include "train/pipeline.h"

namespace rollmesh::train {

spec::Scores score(const model::Decoder& decoder, const spec::Layout& layout,
                   const model::Distribution& distribution, const spec::Group& group) {
  spec::Scores scores;
  std::vector<const spec::Sample*> samples;
  for (const spec::Sample& sample : group.samples) {
    scores.emplace_back(sample.tokens.size());
    samples.push_back(&sample);
  }
  Packer packer(layout.micro_batch_tokens, 1);
  std::vector<MicroBatch> batches = packer.add(group.prompt, samples);
  std::ranges::move(packer.flush(), std::back_inserter(batches));

  const auto head = model::make_readout(decoder, distribution);
  model::Cache cache;
  const auto forward = [&](int64_t index, Streams streams) {
    const MicroBatch& batch = batches.at(index);
    if (batch.has_prompt()) cache = decoder.make_cache(batch.shared_slots);
    for (std::size_t at = 0; at < streams.size(); ++at) {
      const Piece& piece = *batch.forward[at];
      streams[at] = decoder.forward(decoder.make_pass(piece.packed), streams[at], cache);
      if (!decoder.shard().has_head) continue;
      const std::vector<float> outputs = head->score(streams[at], piece.targets, nullptr);
      for (std::size_t target = 0; target < outputs.size(); ++target) {
        const auto [sample, token] = piece.origins[target];
        scores[sample - group.samples.data()][token] = outputs[target];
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
  return scores;
}

}  // namespace rollmesh::train
