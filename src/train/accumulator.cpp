#include "train/accumulator.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace rollmesh::train {

Accumulator::Accumulator(const model::Decoder& decoder, const spec::Layout& layout,
                         const model::Distribution& distribution, const Loss& loss)
    : decoder_(decoder),
      head_(decoder, distribution),
      loss_(loss),
      recompute_(layout.recompute),
      packer_(layout.micro_batch_tokens) {}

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
  for (const MicroBatch& batch : packer_.add(group.prompt, trained)) run(batch, check);
}

Sums Accumulator::finish(const Check& check) {
  for (const MicroBatch& batch : packer_.flush()) run(batch, check);
  token_weights_.clear();
  return std::exchange(sums_, {});
}

void Accumulator::run(const MicroBatch& batch, const Check& check) {
  check();
  const model::SharedKeys shared =
      batch.branches.empty() ? model::SharedKeys() : decoder_.make_shared_keys(batch.slots());
  model::Tape trunk = decoder_.record(batch.trunk.packed, recompute_, shared);
  for (const Piece& branch : batch.branches) {
    check();
    backward(branch, decoder_.record(branch.packed, recompute_, shared));
  }
  backward(batch.trunk, std::move(trunk));
}

void Accumulator::backward(const Piece& piece, model::Tape tape) {
  const auto slope = [&](int64_t target, float log_prob) {
    const auto [sample, index] = piece.origins[target];
    const double weight = token_weights_.at(sample);
    const TokenLoss loss = loss_.at(*sample, index, log_prob);
    sums_.loss += weight * loss.value;
    if (!sample->log_probs.empty()) {
      const double gap = std::abs(double{log_prob} - sample->log_probs[index]);
      if (gap > sums_.log_prob_gap || std::isnan(gap)) sums_.log_prob_gap = gap;
    }
    return static_cast<float>(weight * loss.slope);
  };
  model::Tensor grad = head_.backward(tape.output, piece.targets, slope);
  decoder_.backward(std::move(tape), std::move(grad));
  sums_.fed_tokens += piece.size();
}

}  // namespace rollmesh::train
