#include "train/accumulator.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace rollmesh::train {

Accumulator::Accumulator(const model::Decoder& decoder, const spec::Layout& layout,
                         const model::Distribution& distribution, const Loss& loss)
    : decoder_(decoder),
      head_(model::make_readout(decoder, distribution)),
      loss_(loss),
      recompute_(layout.recompute),
      packer_(layout.micro_batch_tokens, count_in_flight(decoder.team()),
              loss.reach() != Reach::group),
      reducer_(decoder) {}

void Accumulator::add(const spec::Group& group) {
  std::vector<Totals>& totals = totals_.emplace_back();
  std::ranges::transform(group.samples, std::back_inserter(totals), add_up);
  std::vector<const spec::Sample*> trained;
  for (std::size_t position = 0; position < totals.size(); ++position) {
    const spec::Sample& sample = group.samples[position];
    const Part part = loss_.part_of(sample);
    if (part == Part::none || totals[position].tokens == 0) continue;
    sums_.denominator += count_in(loss_.aggregation(), totals[position]);
    if (part == Part::counted) continue;
    members_[&sample] = {totals, position};
    trained.push_back(&sample);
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
  memo_.reset();
  members_.clear();
  totals_.clear();
  Sums sums = std::exchange(sums_, {});
  // All of a replica's workers have the same counts, so only one gives them.
  if (!decoder_.shard().has_head || !decoder_.shard().leads)
    sums.denominator = sums.fed_tokens = sums.reused_tokens = 0;
  return sums;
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
  const model::Team& team = decoder_.team();
  std::vector<int64_t> votes = {index < std::ssize(waiting_) ? 1 : 0, team.is_cancelled() ? 1 : 0};
  if (reducer_.reduces_every_pass()) {
    votes = kernels::download<int64_t>(team.dp.sum(decoder_.kernels().upload(votes)));
  }
  return votes[0] > 0 && votes[1] == 0;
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
  decoder_.record(tapes, recompute_);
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
    const auto [group, position] = members_.at(piece.origins[target].sample);
    group[position].output += outputs[target];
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

model::Tensor Accumulator::differentiate(const Piece& piece, const model::Tape& tape) {
  const auto slope = [&](int64_t target, model::Reading reading) -> model::Reading {
    const auto [sample, index] = piece.origins[target];
    const auto [group, position] = members_.at(sample);
    const Token token = {*sample, index, reading.output, reading.entropy, group, position};
    const TokenLoss loss = loss_.at(token);
    const double weight = weight_in(loss_.aggregation(), token.totals());
    sums_.add(loss, weight);
    if (!sample->versions.empty() && sample->versions[index] == decoder_.weights().version()) {
      sums_.add({.log_prob_gap = std::abs(token.output - sample->log_probs[index])});
    }
    return {static_cast<float>(weight * loss.slope),
            static_cast<float>(weight * loss.entropy_slope)};
  };
  return head_->backward(tape.stream, piece.targets, slope, loss_.reads_entropy(),
                         tape.recall.get());
}

}  // namespace rollmesh::train
