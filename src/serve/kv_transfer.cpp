#include "serve/kv_transfer.h"

#include <ATen/ops/stack.h>

namespace rollmesh::serve {
namespace {

using model::Tensor;

// The KV heads of one block that a shard holds. `is_copy` is true if an earlier tp rank holds them
// too.
struct HeldHeads {
  control::TensorNames names;
  bool is_copy = false;
  bool is_per_sequence = false;
};

// Returns an entry for each block of the shard, in the order of the KV cache.
std::vector<HeldHeads> list_held_heads(const schema::ModelSpec& spec, const schema::Shard& shard) {
  std::vector<HeldHeads> all;
  for (const schema::BlockSpec* block : schema::list_blocks(spec, shard)) {
    HeldHeads& held = all.emplace_back();
    const std::optional<schema::StateSpec> state = block->state();
    if (!state || spec.has_own_cache()) continue;
    held.is_copy = state->heads.is_copy(shard.tp);
    held.is_per_sequence = state->is_per_sequence;
    const Range heads = state->heads.units(shard.tp);
    // The name of a block's first linear layer identifies the block in the whole model. A model
    // that is not native is never split, so the block's index does.
    const std::string name =
        spec.is_native() ? block->linears().front().module() : std::to_string(all.size());
    for (int64_t head = heads.first; head < heads.end(); ++head)
      held.names.push_back(name + "." + std::to_string(head));
  }
  return all;
}

Tensor upload_slots(const model::Model& model, const std::vector<Range>& runs) {
  std::vector<int64_t> slots;
  for (const Range& run : runs) {
    for (int64_t slot = run.first; slot < run.end(); ++slot) slots.push_back(slot);
  }
  return model.kernels().upload(slots);
}

}  // namespace

control::TensorNames name_kv_tensors(const schema::ModelSpec& spec, const schema::Shard& shard) {
  control::TensorNames names;
  for (const HeldHeads& held : list_held_heads(spec, shard))
    names.insert(names.end(), held.names.begin(), held.names.end());
  return names;
}

int64_t count_kv_bytes(const model::Model& model, int64_t tokens) {
  const schema::ModelSpec& spec = model.spec();
  const int64_t value_bytes = model.weights().storage().bfloat16 ? 2 : 4;
  int64_t bytes = 0;
  for (const schema::BlockSpec* block : schema::list_blocks(spec, {{0, spec.layer_count()}})) {
    if (const auto state = block->state())
      bytes += state->tensors * state->heads.size() *
               (state->is_per_sequence ? 4 : tokens * value_bytes);
  }
  return bytes;
}

control::StoredResult read_kv(const model::Model& model, const model::KvCache& cache,
                              const generate::SchedulerOutput::KvTransfer& transfer,
                              comm::TensorChannel& channel) {
  const Tensor index = upload_slots(model, transfer.slots);
  const std::vector<HeldHeads> held = list_held_heads(model.spec(), model.shard());
  control::StoredResult result;
  for (std::size_t block = 0; block < cache.size(); ++block) {
    if (cache[block].empty() || held[block].is_copy) continue;
    std::vector<Tensor> parts;
    for (const Tensor& state : cache[block]) {
      parts.push_back(held[block].is_per_sequence ? state.narrow(1, transfer.state_slot, 1)
                                                  : state.index_select(1, index));
    }
    std::ranges::move(channel.keep(at::stack(parts, 1)).unbind(),
                      std::back_inserter(result.message.tensors));
    std::ranges::copy(held[block].names, std::back_inserter(result.names));
  }
  return result;
}

void write_kv(const model::Model& model, const model::KvCache& cache,
              const generate::SchedulerOutput::KvTransfer& transfer,
              const control::StoredResult& received) {
  std::map<std::string, Tensor> by_name;
  for (std::size_t index = 0; index < received.names.size(); ++index)
    by_name[received.names[index]] = received.message.tensors.at(index);
  const Tensor index = upload_slots(model, transfer.slots);
  const std::vector<HeldHeads> held = list_held_heads(model.spec(), model.shard());
  for (std::size_t block = 0; block < cache.size(); ++block) {
    std::vector<Tensor> heads;
    for (const std::string& name : held[block].names)
      heads.push_back(by_name.at(name).to(model.kernels().device()));
    if (heads.empty()) continue;
    const Tensor parts = at::stack(heads, 1);
    for (int64_t part = 0; part < std::ssize(cache[block]); ++part) {
      if (held[block].is_per_sequence) {
        cache[block][part].narrow(1, transfer.state_slot, 1).copy_(parts[part]);
      } else {
        cache[block][part].index_copy_(1, index, parts[part]);
      }
    }
  }
}

}  // namespace rollmesh::serve
