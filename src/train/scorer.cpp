#include "train/scorer.h"

#include <algorithm>

#include "train/pipeline.h"

namespace rollmesh::train {
namespace {

// Takes an input and its final residual stream, on the workers that have the head.
using OnResidual = std::function<void(const PackedInput& input, const model::Tensor& residual)>;

void run_forward(const model::Model& model, const std::vector<MicroBatch>& batches,
                 model::ExpertLoad* load, const OnResidual& on_residual) {
  // Each micro-batch gets exactly one input, so that it all-gathers sharded weights exactly once
  // and the replicas stay in step.
  std::vector<MicroBatch> singles;
  for (const MicroBatch& batch : batches) {
    for (const auto& input : batch.forward)
      singles.push_back({{input}, {}, batch.prompt_cache_slots});
  }
  const MicroBatch empty_batch;
  const auto batch_at = [&](int64_t index) -> const MicroBatch& {
    return index < std::ssize(singles) ? singles[index] : empty_batch;
  };

  model::KvCache cache;
  int64_t cache_slots = 0;
  const auto forward = [&](int64_t index, Residuals residuals) {
    const MicroBatch& batch = batch_at(index);
    if (batch.forward.empty()) {
      model.join_forward({});
      return residuals;
    }
    if (std::exchange(cache_slots, batch.prompt_cache_slots) != batch.prompt_cache_slots) {
      cache.clear();
      if (cache_slots > 0) cache = model.make_kv_cache(cache_slots);
    }
    const PackedInput& input = *batch.forward.front();
    model::Tensor& residual = residuals.front();
    model::ForwardContext context = model.make_context(input.packed);
    context.forward_load = load;
    residual = model.forward(context, residual, cache, nullptr);
    if (model.shard().has_head && on_residual) on_residual(input, residual);
    return residuals;
  };
  const auto has_batch = [&](int64_t index) {
    return should_continue(model, index < std::ssize(singles),
                           model.weights().storage().shard_weights);
  };
  run_pipeline(model, {.has_batch = has_batch, .batch = batch_at, .forward = forward});
}

}  // namespace

void score_batches(const model::Model& model, const model::OutputHead& head,
                   const std::vector<MicroBatch>& batches, const OnOutput& on_output) {
  run_forward(model, batches, nullptr,
              [&](const PackedInput& input, const model::Tensor& residual) {
                const std::vector<float> outputs = head.score(residual, input.targets, nullptr);
                for (std::size_t target = 0; target < outputs.size(); ++target)
                  on_output(input.origins[target], outputs[target]);
              });
}

model::ExpertCounts count_routes(const model::Model& model,
                                 const std::vector<MicroBatch>& batches) {
  model::ExpertLoad load;
  run_forward(model, batches, &load, nullptr);
  return load.take();
}

schema::Scores score(const model::Model& model, const schema::CallOptions& options,
                     const model::Distribution& distribution, const schema::Group& group,
                     const model::MaskStore* masks) {
  schema::Scores scores;
  std::vector<const schema::Sample*> samples;
  for (const schema::Sample& sample : group.samples) {
    scores.emplace_back(sample.tokens.size());
    samples.push_back(&sample);
  }
  Packer packer(options.micro_batch_tokens, /*in_flight=*/1, /*may_split=*/true,
                !model.spec().has_own_cache());
  std::vector<MicroBatch> batches = packer.add(group.prompt, samples);
  std::ranges::move(packer.flush(), std::back_inserter(batches));
  score_batches(model, *model::make_output_head(model, distribution, masks), batches,
                [&](const TokenOrigin& origin, float output) {
                  scores[origin.sample - group.samples.data()][origin.index] = output;
                });
  return scores;
}

}  // namespace rollmesh::train
