#include "model/weights.h"

namespace rollmesh::model {
namespace {

Tensor part_of(const Tensor& flat, Range range) {
  return flat.defined() ? flat.narrow(0, range.first, range.size) : flat;
}

}  // namespace

Weights::Weights(const spec::Model& model, const kernels::Kernels& kernels, Storage storage,
                 comm::Collectives replicas)
    : partition_(model, replicas.size()), storage_(storage), replicas_(std::move(replicas)) {
  const auto zeros = [&](int64_t size, at::ScalarType dtype = at::kFloat) {
    return kernels.empty({size}, dtype).zero_();
  };
  const auto is_borrowed = [&](const spec::Block& block) {
    return storage.shard_gradients && block.layer != spec::no_layer;
  };
  for (const spec::Block& block : partition_.blocks()) {
    kernels::Parameter whole;
    whole.value =
        zeros(block.size, storage.bfloat16 && block.holds_matrices ? at::kBFloat16 : at::kFloat);
    if (storage.trainable) {
      whole.grad = is_borrowed(block) && block.layer >= 2 ? blocks_[block.layer - 2].grad
                                                          : zeros(block.size);
    }
    blocks_.push_back(whole);
  }
  for (const spec::Place& bucket : partition_.buckets()) {
    const spec::Block& block = partition_.blocks()[bucket.block];
    const kernels::Parameter& whole = blocks_[bucket.block];
    const Range slice = partition_.slice(bucket, replicas_.index());
    kernels::Parameter own = {.value = part_of(whole.value, slice)};
    if (storage.trainable) {
      own.master = own.value.scalar_type() == at::kFloat ? own.value : zeros(slice.size);
      own.grad = is_borrowed(block) ? zeros(slice.size) : part_of(whole.grad, slice);
    }
    buckets_.push_back({block.layer, part_of(whole.value, bucket.values),
                        part_of(whole.grad, bucket.values), own});
  }
}

kernels::Affine Weights::at(spec::Role role, int64_t layer) const {
  kernels::Affine affine;
  for (int64_t index = 0; index < std::ssize(partition_.weights()); ++index) {
    const spec::Weight& weight = partition_.weights()[index];
    if (weight.role != role || weight.layer != layer) continue;
    const spec::Place place = partition_.place(index);
    const kernels::Parameter& whole = blocks_[place.block];
    kernels::Parameter& parameter = weight.is_bias ? affine.bias : affine.weight;
    parameter.value = part_of(whole.value, place.values).view(weight.shape);
    if (storage_.trainable) parameter.grad = part_of(whole.grad, place.values).view(weight.shape);
  }
  return affine;
}

std::vector<Tensor> Weights::owned(const spec::Place& place) const {
  std::vector<Tensor> slices;
  for (const Bucket& bucket : buckets_) {
    slices.push_back(storage_.trainable ? bucket.own.master : bucket.own.value);
  }
  return owned(place, slices);
}

std::vector<Tensor> Weights::owned(const spec::Place& place,
                                   const std::vector<Tensor>& slices) const {
  std::vector<Tensor> views;
  for (const spec::Partition::Piece& piece : partition_.pieces(place, replicas_.index())) {
    views.push_back(part_of(slices.at(piece.bucket), piece.in_slice));
  }
  return views;
}

void Weights::update(const std::function<void(std::size_t bucket)>& change) {
  ++version_;
  // A bucket travels while the next one changes.
  comm::Collectives::Wait previous = [] {};
  for (std::size_t index = 0; index < buckets_.size(); ++index) {
    change(index);
    std::exchange(previous, replicas_.all_gather(buckets_[index].values))();
  }
  previous();
}

void Weights::finish_loading(int64_t version) {
  update([&](std::size_t bucket) {
    const kernels::Parameter& own = buckets_[bucket].own;
    if (own.master.defined()) own.value.copy_(own.master);
  });
  version_ = version;
}

}  // namespace rollmesh::model
