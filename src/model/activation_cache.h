#pragma once

#include <unordered_map>

#include "model/blocks/block.h"
#include "schema/parallel/shard.h"

namespace rollmesh::model {

// Keeps the activations that the sampler computed, so that the trainer can skip its forward pass.
// They are valid until the weights change.
//
// A token is identified by its id and by the token before it, so it is found however it was
// batched, paged or packed. Tokens that arrive once the cache is full are computed again.
class ActivationCache {
 public:
  // What the cache has of one training batch.
  struct Lookup {
    const ActivationCache* cache;
    std::vector<int64_t> found;  // each token's row in the cache, or -1
    Tensor rows;                 // the same on the device, with row 0 for a missing token
    PackedBatch missing;         // the tokens that must be computed
    Tensor missing_rows;         // their rows in the batch
  };

  ActivationCache(const schema::ModelSpec& spec, const schema::Shard& shard,
                  const kernels::Kernels& kernels, int64_t capacity);

  // Gives rows to as many of a batch's first tokens as there is room for. The `write` functions
  // then store that batch's values. Blocks are counted through all of the shard's layers.
  void add(const PackedBatch& batch);
  void write(int64_t block, const BlockActivations& activations) const;
  void write_output(const Tensor& residual) const;
  // `tokens` are the rows of the batch that the logits follow.
  void write_logits(std::span<const int64_t> tokens, const Tensor& logits);

  // Returns null if no token of the batch is cached. The tokens in `recomputed` count as missing.
  // Batches must be looked up in the order in which they write their keys.
  [[nodiscard]] std::unique_ptr<const Lookup> look_up(const PackedBatch& batch,
                                                      std::span<const Range> recomputed = {});
  // A block's activations for the batch. Those that are not `is_cached` are undefined.
  [[nodiscard]] std::vector<Tensor> read(int64_t block, const Lookup& lookup) const;
  [[nodiscard]] Tensor read_output(const Lookup& lookup) const;
  // The logits after those rows of the batch, or an undefined tensor if any of them is missing.
  [[nodiscard]] Tensor read_logits(std::span<const int64_t> tokens, const Lookup& lookup) const;

 private:
  // Walks along each sequence of the batch, and gives each token the row that `find(key)` returns.
  template <class Find>
  void walk(const PackedBatch& batch, const Find& find);
  [[nodiscard]] Tensor gather(const Tensor& table, const Tensor& rows) const;
  void fill(const Tensor& table, const Tensor& values) const;

  const kernels::Kernels& kernels_;
  // By block and activation. Each table has `capacity` rows, or is undefined.
  std::vector<std::vector<Tensor>> tables_;
  Tensor outputs_;
  Tensor logits_;
  std::vector<bool> has_logits_;
  Range newest_;  // the rows of the batch that was added last
  std::unordered_map<std::uint64_t, int64_t> rows_;
  std::vector<int64_t> row_by_slot_;  // the row of the token whose keys are in each KV slot
};

}  // namespace rollmesh::model
