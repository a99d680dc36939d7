#include "train/gradient_accumulator.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "train/scorer.h"
#include "train/spot_check.h"

namespace rollmesh::train {

GradientAccumulator::GradientAccumulator(const model::Model& decoder,
                                         const schema::CallOptions& layout,
                                         const model::Distribution& distribution, const Loss& loss)
    : decoder_(decoder),
      head_(model::make_output_head(decoder, distribution)),
      loss_(loss),
      layout_(layout),
      packer_(make_packer()),
      reducer_(decoder) {}

Packer GradientAccumulator::make_packer() const {
  return {layout_.micro_batch_tokens, count_in_flight(decoder_.parallel()),
          loss_.scope() != LossScope::group};
}

std::vector<const schema::Sample*> GradientAccumulator::select(const schema::Group& group,
                                                               Participation least) const {
  std::vector<const schema::Sample*> samples;
  for (const schema::Sample& sample : group.samples) {
    if (loss_.participation(sample) >= least && sum_sample(sample).tokens > 0)
      samples.push_back(&sample);
  }
  return samples;
}

const std::vector<float>* GradientAccumulator::find_old(const schema::Sample& sample) const {
  const auto [inferred, trained] = old_fields(decoder_.spec());
  if ((sample.*inferred).empty()) return nullptr;
  if (decoder_.kernels().is_exact()) return &(sample.*inferred);
  // A critic values samples just before a step, and its later updates bring the trainer's values.
  const bool has_same_weights = decoder_.spec().scalar_head
                                    ? (sample.*trained).empty()
                                    : sample.was_sampled_by(decoder_.weights().version());
  if (has_same_weights || is_starting_model_) return nullptr;
  return (sample.*trained).empty() ? &(sample.*inferred) : &(sample.*trained);
}

bool GradientAccumulator::is_own_reference() const {
  return is_starting_model_ && !decoder_.kernels().is_exact() && !decoder_.spec().scalar_head;
}

void GradientAccumulator::add(const schema::Group& group) {
  groups_.push_back(&group);
  std::vector<SampleSums>& totals = totals_.emplace_back();
  std::ranges::transform(group.samples, std::back_inserter(totals), sum_sample);
  for (const schema::Sample* sample : select(group, Participation::counted))
    sums_.denominator +=
        sample_denominator(loss_.aggregation(), totals[sample - group.samples.data()]);
  const std::vector<const schema::Sample*> trained = select(group, Participation::trained);
  for (const schema::Sample* sample : trained) {
    const auto position = static_cast<std::size_t>(sample - group.samples.data());
    const std::vector<float>* old = find_old(*sample);
    members_[sample] = {totals, position, old};
    for (std::size_t index = 0; old != nullptr && index < sample->mask.size(); ++index) {
      if (sample->mask[index]) totals[position].old += (*old)[index];
    }
  }
  std::vector<MicroBatch> complete = packer_.add(group.prompt, trained);
  // The newest stay behind, so that there is a last pass for the reduction to hide in. A pipeline
  // waits for all, so that it fills and drains once.
  if (!complete.empty() && decoder_.parallel().pp() == 1 && !reducer_.reduces_every_pass()) {
    run_waiting(false);
  }
  std::ranges::move(complete, std::back_inserter(waiting_));
}

LossStats GradientAccumulator::finish() {
  std::ranges::move(packer_.flush(), std::back_inserter(waiting_));
  run_waiting(true);
  reducer_.finish();
  if (memo_) sums_.add({.log_prob_gap = spot_check(decoder_, *head_, *memo_, groups_)});
  memo_.reset();
  groups_.clear();
  members_.clear();
  totals_.clear();
  LossStats sums = std::exchange(sums_, {});
  // All of a replica's workers have the same counts, so only one gives them.
  if (!decoder_.shard().has_head || decoder_.shard().tp.index > 0)
    sums.denominator = sums.fed_tokens = sums.reused_tokens = 0;
  return sums;
}

TokenOutputs GradientAccumulator::score(std::span<const schema::Group* const> groups,
                                        Participation least) const {
  Packer packer = make_packer();
  std::vector<MicroBatch> batches;
  for (const schema::Group* group : groups)
    std::ranges::move(packer.add(group->prompt, select(*group, least)),
                      std::back_inserter(batches));
  std::ranges::move(packer.flush(), std::back_inserter(batches));
  TokenOutputs outputs;
  score_batches(decoder_, *head_, batches, [&](const TokenOrigin& origin, float output) {
    if (decoder_.shard().tp.index == 0) outputs.set(origin, output);
  });
  return outputs;
}

void GradientAccumulator::run_waiting(bool ends_update) {
  const auto go_forward = [&](int64_t index, Residuals streams) {
    forward(batch(index), streams);
    return streams;
  };
  const auto go_backward = [&](int64_t index, const Residuals& grads) {
    const bool is_last = ends_update && index + 1 == std::ssize(waiting_);
    return backward(batch(index), grads, is_last || reducer_.reduces_every_pass());
  };
  run_pipeline(decoder_,
               {std::bind_front(&GradientAccumulator::has_batch, this),
                std::bind_front(&GradientAccumulator::batch, this), go_forward, go_backward});
  waiting_.clear();
  // What a cancelled group has left.
  shared_keys_ = {};
  tapes_.clear();
}

bool GradientAccumulator::has_batch(int64_t index) const {
  return should_continue(decoder_, index < std::ssize(waiting_), reducer_.reduces_every_pass());
}

const MicroBatch& GradientAccumulator::batch(int64_t index) const {
  return index < std::ssize(waiting_) ? waiting_[index] : idle_;
}

void GradientAccumulator::forward(const MicroBatch& batch, Residuals& streams) {
  if (batch.has_prompt()) shared_keys_ = decoder_.make_prompt_cache(batch.shared_slots);
  std::vector<model::Tape> tapes;
  for (std::size_t at = 0; at < streams.size(); ++at) {
    const model::PackedBatch& packed = batch.forward.at(at)->packed;
    tapes.push_back({decoder_.make_context(packed), shared_keys_, streams[at]});
    if (!memo_) continue;
    const auto& recall = tapes.back().cached = memo_->look_up(packed);
    if (recall) sums_.reused_tokens += std::ssize(packed.ids) - std::ssize(recall->missing.ids);
  }
  if (batch.backward.size() > 1) shared_keys_ = {};
  decoder_.forward_for_backward(tapes, layout_.recompute);
  for (std::size_t at = 0; at < streams.size(); ++at) {
    streams[at] = tapes[at].residual;
    if (decoder_.shard().has_head && loss_.scope() != LossScope::token) {
      add_outputs(*batch.forward[at], tapes[at]);
    }
    tapes_.emplace(batch.forward[at].get(), std::move(tapes[at]));
  }
}

void GradientAccumulator::add_outputs(const PackedInput& piece, const model::Tape& tape) {
  const std::vector<float> outputs = head_->score(tape.residual, piece.targets, tape.cached.get());
  for (std::size_t target = 0; target < outputs.size(); ++target) {
    const auto [group, position, old] = members_.at(piece.origins[target].sample);
    SampleSums& totals = group[position];
    totals.output += outputs[target];
    if (old == nullptr) totals.old = totals.output;
    if (is_own_reference()) totals.reference = totals.output;
  }
}

Residuals GradientAccumulator::backward(const MicroBatch& batch, const Residuals& grads,
                                        bool reduces) {
  std::vector<model::Tape> tapes;
  for (const auto& piece : batch.backward) {
    model::Tape tape = std::move(tapes_.extract(piece.get()).mapped());
    tape.residual =
        decoder_.shard().has_head ? differentiate(*piece, tape) : grads.at(tapes.size());
    tapes.push_back(std::move(tape));
    sums_.fed_tokens += piece->size();
  }
  decoder_.backward(tapes, reduces ? reducer_.begin_pass() : nullptr);
  Residuals results;
  for (const model::Tape& tape : tapes) results.push_back(tape.residual);
  return results;
}

LossInput GradientAccumulator::make_token(const TokenOrigin& origin,
                                          model::HeadOutput reading) const {
  const auto [sample, index] = origin;
  const auto [group, position, old] = members_.at(sample);
  const std::vector<float>& reference = sample->reference_log_probs;
  return {.sample = *sample,
          .index = index,
          .output = reading.output,
          .entropy = reading.entropy,
          .group = group,
          .position = position,
          .old = old == nullptr ? reading.output : (*old)[index],
          .reference = reference.empty() || is_own_reference() ? reading.output : reference[index]};
}

model::Tensor GradientAccumulator::differentiate(const PackedInput& piece,
                                                 const model::Tape& tape) {
  const auto slope = [&](int64_t target, model::HeadOutput reading) -> model::HeadOutput {
    const TokenOrigin& origin = piece.origins[target];
    const LossInput token = make_token(origin, reading);
    const TokenLoss loss = loss_.evaluate(token);
    const double weight = token_weight(loss_.aggregation(), token.sums());
    sums_.add(loss, weight);
    if (!decoder_.spec().scalar_head && token.sample.was_sampled_by(decoder_.weights().version()))
      sums_.add({.log_prob_gap = std::abs(token.output - token.sample.log_probs[token.index])});
    if (members_.at(origin.sample).old == nullptr && !token.sample.log_probs.empty())
      old_outputs_.set(origin, reading.output);
    return {static_cast<float>(weight * loss.grad), static_cast<float>(weight * loss.entropy_grad)};
  };
  return head_->backward(tape.residual, piece.targets, slope, loss_.reads_entropy(),
                         tape.cached.get());
}

}  // namespace rollmesh::train
