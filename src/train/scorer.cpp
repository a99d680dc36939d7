#include "train/scorer.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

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

std::vector<MicroBatch> pack_group(const model::Model& model, const schema::CallOptions& options,
                                   const schema::Group& group) {
  std::vector<const schema::Sample*> samples;
  for (const schema::Sample& sample : group.samples) samples.push_back(&sample);
  Packer packer(options.micro_batch_tokens, /*in_flight=*/1, /*may_split=*/true,
                !model.spec().has_own_cache());
  std::vector<MicroBatch> batches = packer.add(group.prompt, samples);
  std::ranges::move(packer.flush(), std::back_inserter(batches));
  return batches;
}

}  // namespace

void score_batches(const model::Model& model, const model::OutputHead& head,
                   const std::vector<MicroBatch>& batches, const OnOutput& on_output) {
  run_forward(
      model, batches, nullptr, [&](const PackedInput& input, const model::Tensor& residual) {
        const std::vector<model::HeadOutput> outputs = head.score(residual, input.targets, {});
        for (std::size_t target = 0; target < outputs.size(); ++target)
          on_output(input.origins[target], outputs[target].output);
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
  for (const schema::Sample& sample : group.samples) scores.emplace_back(sample.tokens.size());
  score_batches(model, *model::make_output_head(model, distribution, masks),
                pack_group(model, options, group), [&](const TokenOrigin& origin, float output) {
                  scores[origin.sample - group.samples.data()][origin.index] = output;
                });
  return scores;
}

LossStats measure(const model::Model& model, const schema::CallOptions& options, const Loss& loss,
                  const LossHead& head, const schema::Group& group) {
  std::vector<std::vector<model::HeadOutput>> by_sample;
  for (const schema::Sample& sample : group.samples) by_sample.emplace_back(sample.tokens.size());
  run_forward(model, pack_group(model, options, group), nullptr,
              [&](const PackedInput& input, const model::Tensor& residual) {
                const std::vector<model::HeadOutput> outputs =
                    head.head().score(residual, input.targets, head.make_request(input, nullptr));
                for (std::size_t target = 0; target < outputs.size(); ++target) {
                  const auto [sample, index] = input.origins[target];
                  by_sample[sample - group.samples.data()][index] = outputs[target];
                }
              });
  return measure_loss(loss, group, by_sample);
}

model::Tensor compute_head_inputs(const model::Model& model, const schema::CallOptions& options,
                                  const schema::Group& group) {
  const model::VocabProjection projection(model, {});
  std::vector<int64_t> first_rows = {0};
  for (const schema::Sample& sample : group.samples)
    first_rows.push_back(first_rows.back() + std::ssize(sample.tokens));
  const bool has_head = model.shard().has_head;
  const model::Tensor states =
      has_head ? at::zeros({first_rows.back(), model.spec().hidden()}, projection.weight_dtype())
               : model::Tensor();
  run_forward(model, pack_group(model, options, group), nullptr,
              [&](const PackedInput& input, const model::Tensor& residual) {
                if (input.targets.empty()) return;
                std::vector<int64_t> rows;
                for (const auto& [sample, index] : input.origins)
                  rows.push_back(first_rows[sample - group.samples.data()] + index);
                const model::Tensor scored = model.kernels().upload(
                    model::list_field(std::span(input.targets), &model::ScoredToken::row));
                const model::Tensor normed = projection.normalize(residual.index_select(0, scored));
                states.index_copy_(0, at::tensor(rows), normed.to(states.scalar_type()).cpu());
              });
  return states;
}

}  // namespace rollmesh::train
