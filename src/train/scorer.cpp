#include "train/scorer.h"

#include <algorithm>

#include "train/pipeline.h"

namespace rollmesh::train {

void score_batches(const model::Model& decoder, const model::OutputHead& head,
                   const std::vector<MicroBatch>& batches, const OnOutput& on_output) {
  // With one piece in each, every micro-batch gathers sharded weights once.
  std::vector<MicroBatch> singles;
  for (const MicroBatch& batch : batches) {
    for (const auto& piece : batch.forward) singles.push_back({{piece}, {}, batch.shared_slots});
  }
  const MicroBatch idle;
  const auto batch_at = [&](int64_t index) -> const MicroBatch& {
    return index < std::ssize(singles) ? singles[index] : idle;
  };

  model::KvCache cache;
  int64_t cache_slots = 0;
  const auto forward = [&](int64_t index, Residuals streams) {
    const MicroBatch& batch = batch_at(index);
    if (batch.forward.empty()) {
      decoder.forward_for_backward({}, false);  // for the replicas that need this one's weights
      return streams;
    }
    if (std::exchange(cache_slots, batch.shared_slots) != batch.shared_slots) {
      cache.clear();
      if (cache_slots > 0) cache = decoder.make_kv_cache(cache_slots);
    }
    const PackedInput& piece = *batch.forward.front();
    model::Tensor& stream = streams.front();
    stream = decoder.forward(decoder.make_context(piece.packed), stream, cache, nullptr);
    if (!decoder.shard().has_head) return streams;
    const std::vector<float> outputs = head.score(stream, piece.targets, nullptr);
    for (std::size_t target = 0; target < outputs.size(); ++target)
      on_output(piece.origins[target], outputs[target]);
    return streams;
  };
  const auto has_batch = [&](int64_t index) {
    return should_continue(decoder, index < std::ssize(singles),
                           decoder.weights().storage().shard_weights);
  };
  run_pipeline(decoder, {.has_batch = has_batch, .batch = batch_at, .forward = forward});
}

schema::Scores score(const model::Model& decoder, const schema::CallOptions& layout,
                     const model::Distribution& distribution, const schema::Group& group) {
  schema::Scores scores;
  std::vector<const schema::Sample*> samples;
  for (const schema::Sample& sample : group.samples) {
    scores.emplace_back(sample.tokens.size());
    samples.push_back(&sample);
  }
  Packer packer(layout.micro_batch_tokens, 1);
  std::vector<MicroBatch> batches = packer.add(group.prompt, samples);
  std::ranges::move(packer.flush(), std::back_inserter(batches));
  score_batches(decoder, *model::make_output_head(decoder, distribution), batches,
                [&](const TokenOrigin& origin, float output) {
                  scores[origin.sample - group.samples.data()][origin.index] = output;
                });
  return scores;
}

}  // namespace rollmesh::train
