#include "train/reducer.h"

namespace rollmesh::train {
namespace {

// How many replicas have a pass, and how many have given up.
std::vector<int64_t> count_votes(const model::Decoder& decoder, bool has_pass, bool gives_up) {
  const model::Tensor votes =
      decoder.kernels().upload(std::vector<int64_t>{has_pass ? 1 : 0, gives_up ? 1 : 0});
  decoder.weights().replicas().sum(votes);
  return kernels::download<int64_t>(votes);
}

}  // namespace

bool Reducer::is_alone() const {
  return decoder_.weights().replicas().size() == 1 && !reduces_every_pass();
}

bool Reducer::reduces_every_pass() const { return decoder_.weights().storage().shard_gradients; }

bool Reducer::vote(bool has_pass) const {
  const std::vector<int64_t> counts = count_votes(decoder_, has_pass, false);
  if (counts[1] > 0) throw std::runtime_error("cancelled");
  return counts[0] > 0;
}

void Reducer::give_up() const { count_votes(decoder_, false, true); }

model::AfterLayer Reducer::begin_pass() {
  if (is_alone()) return {};
  vote(true);
  return [this](int64_t layer) { after_layer(layer); };
}

void Reducer::finish() {
  if (is_alone()) return;
  while (vote(false)) {
    for (int64_t layer = decoder_.model().layers() - 1; layer >= 0; --layer) after_layer(layer);
  }
  for (const model::Bucket& bucket : decoder_.weights().buckets()) {
    if (bucket.layer != spec::no_layer) continue;
    launch(bucket);
    land(1);
  }
  land(0);
}

void Reducer::after_layer(int64_t layer) {
  const std::size_t earlier = flights_.size();
  for (const model::Bucket& bucket : decoder_.weights().buckets()) {
    if (bucket.layer == layer) launch(bucket);
  }
  // The layer before is about to lend its buffer to the next.
  land(layer > 0 ? flights_.size() - earlier : 0);
}

void Reducer::launch(const model::Bucket& bucket) {
  const model::Tensor sum = decoder_.kernels().empty(bucket.own.grad.sizes(), at::kFloat);
  flights_.push_back(
      {&bucket, sum, decoder_.weights().replicas().reduce_scatter(sum, bucket.grads)});
}

void Reducer::land(std::size_t keep) {
  for (; flights_.size() > keep; flights_.pop_front()) {
    const auto& [bucket, sum, wait] = flights_.front();
    wait();
    bucket->grads.zero_();  // and with it the replica's own slice, unless that lies apart
    bucket->own.grad.add_(sum);
  }
}

}  // namespace rollmesh::train
