#include "train/gradient_reducer.h"

namespace rollmesh::train {

bool GradientReducer::reduces_every_pass() const {
  return decoder_.weights().storage().shard_gradients;
}

model::AfterLayer GradientReducer::begin_pass() {
  has_begun_ = true;
  return [this](int64_t layer) { after_layer(layer); };
}

void GradientReducer::finish() {
  if (!std::exchange(has_begun_, false) && !reduces_every_pass()) {
    for (int64_t layer = decoder_.shard().layers.size - 1; layer >= 0; --layer) after_layer(layer);
  }
  decoder_.weights().sum_replicated_grads(schema::no_layer);
  for (const model::Bucket& bucket : decoder_.weights().buckets()) {
    if (bucket.layer != schema::no_layer) continue;
    launch(bucket);
    land(1);
  }
  land(0);
}

void GradientReducer::after_layer(int64_t layer) {
  decoder_.weights().sum_replicated_grads(layer);
  const std::size_t earlier = flights_.size();
  for (const model::Bucket& bucket : decoder_.weights().buckets()) {
    if (bucket.layer == layer) launch(bucket);
  }
  // The layer before is about to lend its buffer to the next.
  land(layer > 0 ? flights_.size() - earlier : 0);
}

void GradientReducer::launch(const model::Bucket& bucket) {
  if (bucket.own.grad.is_set_to(bucket.grads)) return;  // a lone replica, which adds to its own
  const model::Tensor sum = decoder_.kernels().empty(bucket.own.grad.sizes(), at::kFloat);
  flights_.push_back({&bucket, sum, decoder_.parallel().dp.reduce_scatter(sum, bucket.grads)});
}

void GradientReducer::land(std::size_t keep) {
  for (; flights_.size() > keep; flights_.pop_front()) {
    const auto& [bucket, sum, wait] = flights_.front();
    wait();
    bucket->grads.zero_();  // and with it the replica's own slice, unless that lies apart
    bucket->own.grad.add_(sum);
  }
}

}  // namespace rollmesh::train
