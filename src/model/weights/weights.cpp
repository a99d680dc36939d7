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
  using SharedTensors = std::map<std::pair<bool, int64_t>, Tensor>;  // by `is_expert` and parity
  SharedTensors shared_values;
  SharedTensors shared_grads;
  for (const schema::FlatBuffer& buffer : layout_.buffers()) {
    const auto make = [&](bool is_shared, SharedTensors& shared, at::ScalarType dtype) {
      if (!is_shared) return allocate(buffer.size, dtype);
      Tensor& tensor = shared[{buffer.is_expert, buffer.layer % 2}];
      if (!tensor.defined())
        tensor = allocate(schema::rotating_buffer_size(layout_.buffers(), buffer), dtype);
      return rows_of(tensor, {0, buffer.size});
    };
    kernels::Parameter& whole = buffers_.emplace_back();
    whole.value = make(is_gathered(buffer), shared_values,
                       storage_.bfloat16 && !buffer.is_float32 ? at::kBFloat16 : at::kFloat);
    if (storage_.trainable) whole.grad = make(shares_grad_buffer(buffer), shared_grads, at::kFloat);
  }
}

void Weights::allocate_buckets() {
  for (const schema::BufferRange& bucket : layout_.buckets()) {
    const schema::FlatBuffer& buffer = layout_.buffers()[bucket.buffer];
    const kernels::Parameter& whole = buffers_[bucket.buffer];
    const Range range = layout_.owned_range(bucket, parallel_.dp.rank());
    kernels::Parameter own = {.value = is_gathered(buffer)
                                           ? allocate(range.size, whole.value.scalar_type())
                                           : rows_of(whole.value, range)};
    if (storage_.trainable) {
      own.master = own.value.scalar_type() == at::kFloat ? own.value : allocate(range.size);
      own.grad = shares_grad_buffer(buffer) ? allocate(range.size) : rows_of(whole.grad, range);
    }
    buckets_.push_back({buffer.layer, rows_of(whole.value, bucket.values),
                        rows_of(whole.grad, bucket.values), own, buffer.is_frozen,
                        buffer.is_expert ? &parallel_.expert_dp : &parallel_.dp});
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
  for (const schema::ParamSlice& slice : layout_.distinct(parallel_.dp.rank()))
    distinct.push_back(view_slice(grads, slice));
  return distinct;
}

void Weights::start_gathering(int64_t layer) const {
  GatherBuffer& buffer = gather_buffers_.at(layer % 2);
  if (std::exchange(buffer.layer, layer) == layer) return;
  for (std::size_t index = 0; index < buckets_.size(); ++index) {
    const Bucket& bucket = buckets_[index];
    if (bucket.layer != layer || !is_gathered(buffer_of(index))) continue;
    const comm::ProcessGroup& replicas = *bucket.replicas;
    bucket.values.view({replicas.size(), -1})[replicas.rank()].copy_(bucket.own.value);
    buffer.pending.push_back(replicas.all_gather(bucket.values));
  }
}

void Weights::gather_layer(int64_t layer, int64_t next) const {
  if (!storage_.shard_weights) return;
  start_gathering(layer);
  if (next >= 0 && next < layers_) start_gathering(next);
  for (const auto& wait : std::exchange(gather_buffers_.at(layer % 2).pending, {})) wait();
}

void Weights::sum_replicated_grads(int64_t layer) const {
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    const schema::FlatBuffer& buffer = layout_.buffers()[index];
    // A buffer that ZeRO-2 leaves alone adds up gradients over all passes, so it is summed once,
    // last.
    const bool waits = storage_.shard_gradients && !shares_grad_buffer(buffer);
    if ((waits ? schema::no_layer : buffer.layer) != layer || buffer.replicated.empty()) continue;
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
    if (is_gathered(buffer_of(index))) continue;
    std::exchange(previous, buckets_[index].replicas->all_gather(buckets_[index].values))();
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
