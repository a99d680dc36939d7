#pragma once

#include <span>

#include "kernels/kernels.h"
#include "schema/sampling_mask.h"

namespace rollmesh::model {

// A fixed amount of device memory that holds one training step's sampling masks, from sampling
// until the step's last update. It serves workers that both sample and train. Every tp rank stores
// every mask at the same place, because another rank may score a token than the one that sampled
// it.
class MaskStore {
 public:
  // Makes a store without any room.
  MaskStore() = default;
  // `version` is that of the weights which sample the step.
  MaskStore(const kernels::Kernels& kernels, int64_t bytes, int64_t version);

  [[nodiscard]] int64_t version() const { return version_; }
  [[nodiscard]] int64_t free_words() const { return words_.defined() ? words_.numel() - used_ : 0; }
  [[nodiscard]] const at::Tensor& words() const { return words_; }

  // Copies packed masks into the store without waiting, and returns the place of their first word.
  // They must fit.
  int64_t append(const at::Tensor& words);
  // Returns a stored mask's range of `words`. Throws std::logic_error if the store does not hold
  // it.
  [[nodiscard]] Range find(const schema::SamplingMask::Stored& stored) const;

 private:
  at::Tensor words_;
  int64_t used_ = 0;
  int64_t version_ = -1;
};

// Masks the ids that were excluded when each row's token was sampled, so that the softmax covers
// the same ids as the sampler's did. A row's mask may be null, and so may `store`.
void apply_sampling_masks(const kernels::Kernels& kernels, const at::Tensor& logits,
                          std::span<const schema::SamplingMask* const> masks,
                          const MaskStore* store);

}  // namespace rollmesh::model
