#include "model/weights/weights.h"

#include "kernels/rounding.h"
#include "model/modules/slices.h"

namespace rollmesh::model {

Tensor view_slice(const std::vector<Tensor>& tensors, const schema::ParamSlice& slice) {
  const auto [rows, columns] = slice.rect;
  const Range span = {slice.offset, ((rows.size - 1) * slice.stride) + columns.size};
  return rows_of(tensors.at(slice.tensor), span)
      .as_strided({rows.size, columns.size}, {slice.stride, 1});
}

Weights::Weights(const schema::ModelSpec& spec, const schema::Shard& shard,
                 const kernels::Kernels& kernels, StorageOptions storage,
                 const ParallelContext& parallel)
    : kernels_(kernels),
      parallel_(parallel),
      layers_(shard.layers.size),
      layout_(schema::list_params(spec), shard, parallel.dp.size()),
      storage_(storage) {
  allocate_buffers();
  allocate_buckets();
}

Tensor Weights::allocate(int64_t size, at::ScalarType dtype) const {
  const Tensor tensor = kernels_.empty({size}, dtype);
  // The optimiser also reads the padding between weights, so trainable storage starts as zeros.
  return storage_.trainable ? tensor.zero_() : tensor;
}

void Weights::allocate_buffers() {
  std::array<Tensor, 2> shared_values;
  std::array<Tensor, 2> shared_grads;
  for (const schema::FlatBuffer& buffer : layout_.buffers()) {
    const auto make = [&](bool is_shared, std::array<Tensor, 2>& shared, at::ScalarType dtype) {
      if (!is_shared) return allocate(buffer.size, dtype);
      const int64_t parity = buffer.layer % 2;
      Tensor& tensor = shared.at(parity);
      if (!tensor.defined())
        tensor = allocate(schema::rotating_buffer_size(layout_.buffers(), parity), dtype);
      return rows_of(tensor, {0, buffer.size});
    };
    kernels::Parameter& whole = buffers_.emplace_back();
    whole.value = make(is_gathered(buffer.layer), shared_values,
                       storage_.bfloat16 && !buffer.is_float32 ? at::kBFloat16 : at::kFloat);
    if (storage_.trainable)
      whole.grad = make(shares_grad_buffer(buffer.layer), shared_grads, at::kFloat);
  }
}

void Weights::allocate_buckets() {
  for (const schema::BufferRange& bucket : layout_.buckets()) {
    const int64_t layer = layout_.buffers()[bucket.buffer].layer;
    const kernels::Parameter& whole = buffers_[bucket.buffer];
    const Range range = layout_.owned_range(bucket, parallel_.dp.rank());
    kernels::Parameter own = {.value = is_gathered(layer)
                                           ? allocate(range.size, whole.value.scalar_type())
                                           : rows_of(whole.value, range)};
    if (storage_.trainable) {
      own.master = own.value.scalar_type() == at::kFloat ? own.value : allocate(range.size);
      own.grad = shares_grad_buffer(layer) ? allocate(range.size) : rows_of(whole.grad, range);
    }
    buckets_.push_back({layer, rows_of(whole.value, bucket.values),
                        rows_of(whole.grad, bucket.values), own,
                        layout_.buffers()[bucket.buffer].is_frozen});
  }
}

kernels::Parameter Weights::find(const std::string& module, schema::ParamKind kind) const {
  kernels::Parameter parameter;
  if (const std::optional<schema::LocalParam> local = layout_.find(module, kind)) {
    const auto& [place, shape] = *local;
    const kernels::Parameter& whole = buffers_[place.buffer];
    parameter.value = rows_of(whole.value, place.values).view(shape);
    if (storage_.trainable && !layout_.buffers()[place.buffer].is_frozen)
      parameter.grad = rows_of(whole.grad, place.values).view(shape);
  }
  return parameter;
}

std::vector<Tensor> Weights::resident() const {
  std::vector<Tensor> tensors;
  if (storage_.shard_weights) {
    for (const Bucket& bucket : buckets_) tensors.push_back(bucket.own.value);
  } else {
    for (const kernels::Parameter& buffer : buffers_) tensors.push_back(buffer.value);
  }
  return tensors;
}

std::vector<Tensor> Weights::owned() const {
  std::vector<Tensor> tensors;
  for (const Bucket& bucket : buckets_)
    tensors.push_back(storage_.trainable ? bucket.own.master : bucket.own.value);
  return tensors;
}

std::vector<Tensor> Weights::distinct_grads() const {
  std::vector<Tensor> grads;
  for (const Bucket& bucket : buckets_) grads.push_back(bucket.own.grad);
  if (std::ranges::none_of(layout_.whole(), &schema::ParamSlice::is_copy)) return grads;
  std::vector<Tensor> distinct;
  for (const schema::ParamSlice& slice : layout_.owned(parallel_.dp.rank())) {
    if (!slice.is_copy) distinct.push_back(view_slice(grads, slice));
  }
  return distinct;
}

void Weights::start_gathering(int64_t layer) const {
  GatherBuffer& buffer = gather_buffers_.at(layer % 2);
  if (std::exchange(buffer.layer, layer) == layer) return;
  for (const Bucket& bucket : buckets_) {
    if (bucket.layer != layer) continue;
    bucket.values.view({parallel_.dp.size(), -1})[parallel_.dp.rank()].copy_(bucket.own.value);
    buffer.pending.push_back(parallel_.dp.all_gather(bucket.values));
  }
}

void Weights::gather_layer(int64_t layer, int64_t next) const {
  if (!is_gathered(layer)) return;
  start_gathering(layer);
  if (next >= 0 && next < layers_) start_gathering(next);
  for (const auto& wait : std::exchange(gather_buffers_.at(layer % 2).pending, {})) wait();
}

void Weights::sum_replicated_grads(int64_t layer) const {
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    const schema::FlatBuffer& buffer = layout_.buffers()[index];
    if (buffer.layer != layer || buffer.replicated.empty()) continue;
    const Tensor& grads = buffers_[index].grad;
    Tensor sum = kernels_.empty({buffer.sum_size}, at::kFloat).zero_();
    for (const auto& [in_buffer, in_sum] : buffer.replicated)
      rows_of(sum, in_sum).copy_(rows_of(grads, in_buffer));
    sum = parallel_.tp.all_reduce(std::move(sum));
    for (const auto& [in_buffer, in_sum] : buffer.replicated)
      rows_of(grads, in_buffer).copy_(rows_of(sum, in_sum));
  }
}

void Weights::update(const std::function<void(std::size_t bucket)>& change) {
  const int64_t version = std::exchange(version_, no_version);
  gather_buffers_ = {};
  // Each bucket is all-gathered while the next one is updated.
  comm::ProcessGroup::Wait previous = [] {};
  for (std::size_t index = 0; index < buckets_.size(); ++index) {
    change(index);
    if (is_gathered(buckets_[index].layer)) continue;
    std::exchange(previous, parallel_.dp.all_gather(buckets_[index].values))();
  }
  previous();
  version_ = version + 1;
}

void Weights::finish_loading(int64_t version) {
  update([&](std::size_t bucket) {
    const kernels::Parameter& own = buckets_[bucket].own;
    if (own.master.defined()) kernels::copy_weights(own.value, own.master);
  });
  version_ = version;
}

}  // namespace rollmesh::model
