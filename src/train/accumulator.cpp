#include "train/accumulator.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace rollmesh::train {

void Sums::add(const Sums& more) {
  loss += more.loss;
  denominator += more.denominator;
  if (more.log_prob_gap > log_prob_gap || std::isnan(more.log_prob_gap)) {
    log_prob_gap = more.log_prob_gap;
  }
  fed_tokens += more.fed_tokens;
}

Accumulator::Accumulator(const model::Decoder& decoder, const spec::Layout& layout,
                         const model::Distribution& distribution, const Loss& loss)
    : decoder_(decoder),
      head_(decoder, distribution),
      loss_(loss),
      recompute_(layout.recompute),
      packer_(layout.micro_batch_tokens),
      reducer_(decoder) {}

void Accumulator::add(spec::Group& group, const Check& check) {
  const Aggregation aggregation = loss_.aggregation();
  std::vector<spec::Sample*> trained;
  for (spec::Sample& sample : group.samples) {
    const auto tokens =
        static_cast<double>(std::count(sample.mask.begin(), sample.mask.end(), true));
    const Part part = loss_.part_of(sample);
    if (part == Part::none || tokens == 0) continue;
    sums_.denominator += aggregation == Aggregation::token_mean ? tokens : 1;
    if (part == Part::counted) continue;
    token_weights_[&sample] = aggregation == Aggregation::seq_mean_token_mean ? 1 / tokens : 1;
    trained.push_back(&sample);
  }
  std::ranges::move(packer_.add(group.prompt, trained), std::back_inserter(waiting_));
  // One stays behind, so that there is a last pass for the reduction to hide in.
  while (waiting_.size() > 1 && !reducer_.reduces_every_pass()) run_next(false, check);
}

Sums Accumulator::finish(const Check& check) {
  const Check check_together = [&] {
    try {
      check();
    } catch (...) {
      reducer_.give_up();
      throw;
    }
  };
  std::ranges::move(packer_.flush(), std::back_inserter(waiting_));
  while (!waiting_.empty()) run_next(waiting_.size() == 1, check_together);
  reducer_.finish();
  token_weights_.clear();
  return std::exchange(sums_, {});
}

void Accumulator::run_next(bool is_last, const Check& check) {
  check();
  const MicroBatch batch = std::move(waiting_.front());
  waiting_.pop_front();
  const bool always = reducer_.reduces_every_pass();
  const model::SharedKeys shared =
      batch.branches.empty() ? model::SharedKeys() : decoder_.make_shared_keys(batch.slots());
  model::Tape trunk = decoder_.record(batch.trunk.packed, recompute_, shared);
  for (const Piece& branch : batch.branches) {
    check();
    backward(branch, decoder_.record(branch.packed, recompute_, shared), always);
  }
  backward(batch.trunk, std::move(trunk), always || is_last);
}

void Accumulator::backward(const Piece& piece, model::Tape tape, bool reduces) {
  const auto slope = [&](int64_t target, float log_prob) {
    const auto [sample, index] = piece.origins[target];
    const double weight = token_weights_.at(sample);
    const TokenLoss loss = loss_.at(*sample, index, log_prob);
    const double gap =
        sample->log_probs.empty() ? 0 : std::abs(double{log_prob} - sample->log_probs[index]);
    sums_.add({.loss = weight * loss.value, .log_prob_gap = gap});
    return static_cast<float>(weight * loss.slope);
  };
  model::Tensor grad = head_.backward(tape.output, piece.targets, slope);
  decoder_.backward(std::move(tape), std::move(grad), reduces ? reducer_.begin_pass() : nullptr);
  sums_.fed_tokens += piece.size();
}

}  // namespace rollmesh::train
