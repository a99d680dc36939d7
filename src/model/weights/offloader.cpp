#include "model/weights/offloader.h"

#include <ATen/ops/from_blob.h>

namespace rollmesh::model {

void Offloader::offload(const Tensor& tensor, Content content) {
  if (!tensor.defined() || tensor.storage().data() == nullptr) return;
  auto& [storage, copy] = entries_[tensor.storage().unsafeGetStorageImpl()];
  storage = tensor.storage();
  if (content == Content::changing || (content == Content::frozen && !copy)) {
    const auto size = static_cast<int64_t>(storage.nbytes());
    if (!copy) copy.emplace(storage.device(), size);
    copy->bytes().copy_(at::from_blob(storage.mutable_data(), {size},
                                      at::dtype(at::kByte).device(storage.device())));
    copy->release_pages();
  }
  storage.set_data_ptr_noswap({nullptr, storage.device()});
}

void Offloader::restore() {
  // The largest storages are allocated first, so that the small ones can fill the gaps.
  std::vector<Entry*> offloaded;
  for (auto& [key, entry] : entries_) {
    if (is_offloaded(entry.storage)) offloaded.push_back(&entry);
  }
  std::ranges::sort(offloaded, std::greater{},
                    [](const Entry* entry) { return entry->storage.nbytes(); });
  for (Entry* entry : offloaded) {
    auto& [storage, copy] = *entry;
    const Tensor fresh = kernels_->empty({static_cast<int64_t>(storage.nbytes())}, at::kByte);
    if (copy) {
      fresh.copy_(copy->bytes());
      copy->release_pages();
    } else {
      fresh.zero_();
    }
    storage.set_data_ptr_noswap(fresh.storage().set_data_ptr({nullptr, storage.device()}));
  }
}

std::vector<Tensor> Offloader::readable(std::vector<Tensor> tensors) const {
  for (Tensor& tensor : tensors) {
    if (!is_offloaded(tensor)) continue;
    const auto& copy = entries_.at(tensor.storage().unsafeGetStorageImpl()).copy;
    if (!copy) throw std::logic_error("a tensor that was dropped cannot be read");
    tensor = copy->bytes()
                 .view(tensor.scalar_type())
                 .as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  }
  return tensors;
}

void Offloader::release_pages() const {
  for (const auto& [key, entry] : entries_) {
    if (entry.copy) entry.copy->release_pages();
  }
}

}  // namespace rollmesh::model
