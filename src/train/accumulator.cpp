#include "train/accumulator.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "train/scorer.h"
#include "train/spot_check.h"

namespace rollmesh::train {

Accumulator::Accumulator(const model::Decoder& decoder, const spec::Layout& layout,
                         const model::Distribution& distribution, const Loss& loss)
    : decoder_(decoder),
      head_(model::make_readout(decoder, distribution)),
      loss_(loss),
      layout_(layout),
      packer_(make_packer()),
      reducer_(decoder) {}

Packer Accumulator::make_packer() const {
  return {layout_.micro_batch_tokens, count_in_flight(decoder_.team()),
          loss_.reach() != Reach::group};
}

std::vector<const spec::Sample*> Accumulator::select(const spec::Group& group, Part least) const {
  std::vector<const spec::Sample*> samples;
  for (const spec::Sample& sample : group.samples) {
    if (loss_.part_of(sample) >= least && add_up(sample).tokens > 0) samples.push_back(&sample);
  }
  return samples;
}

const std::vector<float>* Accumulator::find_old(const spec::Sample& sample) const {
  const auto [inferred, trained] = old_fields(decoder_.model());
  if ((sample.*inferred).empty()) return nullptr;
  if (decoder_.kernels().is_exact()) return &(sample.*inferred);
  // A critic values samples just before a step, and its later updates bring the trainer's values.
  const bool has_same_weights = decoder_.model().scalar_head
                                    ? (sample.*trained).empty()
                                    : sample.was_drawn_by(decoder_.weights().version());
  if (has_same_weights || is_starting_model_) return nullptr;
  return (sample.*trained).empty() ? &(sample.*inferred) : &(sample.*trained);
}

bool Accumulator::is_own_reference() const {
  return is_starting_model_ && !decoder_.kernels().is_exact() && !decoder_.model().scalar_head;
}

void Accumulator::add(const spec::Group& group) {
  groups_.push_back(&group);
  std::vector<Totals>& totals = totals_.emplace_back();
  std::ranges::transform(group.samples, std::back_inserter(totals), add_up);
  for (const spec::Sample* sample : select(group, Part::counted))
    sums_.denominator += count_in(loss_.aggregation(), totals[sample - group.samples.data()]);
  const std::vector<const spec::Sample*> trained = select(group, Part::trained);
  for (const spec::Sample* sample : trained) {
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
  if (!complete.empty() && decoder_.team().pp() == 1 && !reducer_.reduces_every_pass()) {
    run_waiting(false);
  }
  std::ranges::move(complete, std::back_inserter(waiting_));
}

Sums Accumulator::finish() {
  std::ranges::move(packer_.flush(), std::back_inserter(waiting_));
  run_waiting(true);
  reducer_.finish();
  if (memo_) sums_.add({.log_prob_gap = spot_check(decoder_, *head_, *memo_, groups_)});
  memo_.reset();
  groups_.clear();
  members_.clear();
  totals_.clear();
  Sums sums = std::exchange(sums_, {});
  // All of a replica's workers have the same counts, so only one gives them.
  if (!decoder_.shard().has_head || !decoder_.shard().leads)
    sums.denominator = sums.fed_tokens = sums.reused_tokens = 0;
  return sums;
}

Outputs Accumulator::score(std::span<const spec::Group* const> groups, Part least) const {
  Packer packer = make_packer();
  std::vector<MicroBatch> batches;
  for (const spec::Group* group : groups)
    std::ranges::move(packer.add(group->prompt, select(*group, least)),
                      std::back_inserter(batches));
  std::ranges::move(packer.flush(), std::back_inserter(batches));
  Outputs outputs;
  score_batches(decoder_, *head_, batches, [&](const Origin& origin, float output) {
    if (decoder_.shard().leads) outputs.set(origin, output);
  });
  return outputs;
}

void Accumulator::run_waiting(bool ends_update) {
  const auto go_forward = [&](int64_t index, Streams streams) {
    forward(batch(index), streams);
    return streams;
  };
  const auto go_backward = [&](int64_t index, const Streams& grads) {
    const bool is_last = ends_update && index + 1 == std::ssize(waiting_);
    return backward(batch(index), grads, is_last || reducer_.reduces_every_pass());
  };
  run_pipeline(decoder_, {std::bind_front(&Accumulator::has_batch, this),
                          std::bind_front(&Accumulator::batch, this), go_forward, go_backward});
  waiting_.clear();
  // What a cancelled group has left.
  shared_keys_ = {};
  tapes_.clear();
}

bool Accumulator::has_batch(int64_t index) const {
  return goes_on(decoder_, index < std::ssize(waiting_), reducer_.reduces_every_pass());
}

const MicroBatch& Accumulator::batch(int64_t index) const {
  return index < std::ssize(waiting_) ? waiting_[index] : idle_;
}

void Accumulator::forward(const MicroBatch& batch, Streams& streams) {
  if (batch.has_prompt()) shared_keys_ = decoder_.make_shared_keys(batch.shared_slots);
  std::vector<model::Tape> tapes;
  for (std::size_t at = 0; at < streams.size(); ++at) {
    const model::Packed& packed = batch.forward.at(at)->packed;
    tapes.push_back({decoder_.make_pass(packed), shared_keys_, streams[at]});
    if (!memo_) continue;
    const auto& recall = tapes.back().recall = memo_->recall(packed);
    if (recall) sums_.reused_tokens += std::ssize(packed.ids) - std::ssize(recall->rest.ids);
  }
  if (batch.backward.size() > 1) shared_keys_ = {};
  decoder_.record(tapes, layout_.recompute);
  for (std::size_t at = 0; at < streams.size(); ++at) {
    streams[at] = tapes[at].stream;
    if (decoder_.shard().has_head && loss_.reach() != Reach::token) {
      add_outputs(*batch.forward[at], tapes[at]);
    }
    tapes_.emplace(batch.forward[at].get(), std::move(tapes[at]));
  }
}

void Accumulator::add_outputs(const Piece& piece, const model::Tape& tape) {
  const std::vector<float> outputs = head_->score(tape.stream, piece.targets, tape.recall.get());
  for (std::size_t target = 0; target < outputs.size(); ++target) {
    const auto [group, position, old] = members_.at(piece.origins[target].sample);
    Totals& totals = group[position];
    totals.output += outputs[target];
    if (old == nullptr) totals.old = totals.output;
    if (is_own_reference()) totals.reference = totals.output;
  }
}

Streams Accumulator::backward(const MicroBatch& batch, const Streams& grads, bool reduces) {
  std::vector<model::Tape> tapes;
  for (const auto& piece : batch.backward) {
    model::Tape tape = std::move(tapes_.extract(piece.get()).mapped());
    tape.stream = decoder_.shard().has_head ? differentiate(*piece, tape) : grads.at(tapes.size());
    tapes.push_back(std::move(tape));
    sums_.fed_tokens += piece->size();
  }
  decoder_.backward(tapes, reduces ? reducer_.begin_pass() : nullptr);
  Streams results;
  for (const model::Tape& tape : tapes) results.push_back(tape.stream);
  return results;
}

Token Accumulator::make_token(const Origin& origin, model::Reading reading) const {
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

model::Tensor Accumulator::differentiate(const Piece& piece, const model::Tape& tape) {
  const auto slope = [&](int64_t target, model::Reading reading) -> model::Reading {
    const Origin& origin = piece.origins[target];
    const Token token = make_token(origin, reading);
    const TokenLoss loss = loss_.at(token);
    const double weight = weight_in(loss_.aggregation(), token.totals());
    sums_.add(loss, weight);
    if (!decoder_.model().scalar_head && token.sample.was_drawn_by(decoder_.weights().version()))
      sums_.add({.log_prob_gap = std::abs(token.output - token.sample.log_probs[token.index])});
    if (members_.at(origin.sample).old == nullptr && !token.sample.log_probs.empty())
      old_outputs_.set(origin, reading.output);
    return {static_cast<float>(weight * loss.slope),
            static_cast<float>(weight * loss.entropy_slope)};
  };
  return head_->backward(tape.stream, piece.targets, slope, loss_.reads_entropy(),
                         tape.recall.get());
}

}  // namespace rollmesh::train
