#include "serve/kv_transfer.h"

#include <ATen/ops/stack.h>

namespace rollmesh::serve {
namespace {

using model::Tensor;

Tensor list_slots(const model::Decoder& decoder, const std::vector<Range>& runs) {
  std::vector<int64_t> slots;
  for (const Range& run : runs) {
    for (int64_t slot = run.first; slot < run.end(); ++slot) slots.push_back(slot);
  }
  return decoder.kernels().upload(slots);
}

}  // namespace

control::TensorNames name_kv_tensors(const schema::Shard& shard) {
  control::TensorNames names;
  for (int64_t layer = shard.layers.first; layer < shard.layers.end(); ++layer) {
    for (int64_t head = shard.kv_heads.first; head < shard.kv_heads.end(); ++head)
      names.push_back(std::to_string(layer) + "." + std::to_string(head));
  }
  return names;
}

int64_t count_kv_bytes(const model::Decoder& decoder, int64_t tokens) {
  const schema::ModelSpec& model = decoder.spec();
  return 2 * model.layers() * model.kv_width() * tokens *
         (decoder.weights().storage().bfloat16 ? 2 : 4);
}

control::StoredResult read_kv(const model::Decoder& decoder, const model::KvCache& cache,
                              const std::vector<Range>& slots) {
  if (!decoder.shard().leads_kv) return {};
  const Tensor index = list_slots(decoder, slots);
  control::StoredResult result = {.names = name_kv_tensors(decoder.shard())};
  for (const auto& [keys, values] : cache) {
    const Tensor heads = at::stack({keys.index_select(1, index), values.index_select(1, index)}, 1);
    // In host memory, since the mailbox's thread sends them.
    std::ranges::move(heads.cpu().unbind(), std::back_inserter(result.message.tensors));
  }
  return result;
}

void write_kv(const model::Decoder& decoder, const model::KvCache& cache,
              const std::vector<Range>& slots, const control::StoredResult& keys) {
  std::map<std::string, Tensor> by_name;
  for (std::size_t index = 0; index < keys.names.size(); ++index)
    by_name[keys.names[index]] = keys.message.tensors.at(index);
  const Tensor index = list_slots(decoder, slots);
  const control::TensorNames names = name_kv_tensors(decoder.shard());
  auto name = names.begin();
  for (const kernels::KeyValues& layer : cache) {
    for (int64_t head = 0; head < layer.keys.size(0); ++head) {
      const Tensor pair = by_name.at(*name++).to(decoder.kernels().device());
      layer.keys[head].index_copy_(0, index, pair[0]);
      layer.values[head].index_copy_(0, index, pair[1]);
    }
  }
}

}  // namespace rollmesh::serve
