#pragma once

#include <map>
#include <unordered_map>

#include "model/blocks/block.h"
#include "schema/parallel/shard.h"

namespace rollmesh::model {

// Keeps the activations that the sampler computed, so that the trainer can skip its forward pass
// for those tokens. The activations are valid until the weights change.
//
// A token's key is its id and the cache row of the token before it, which stands for the whole
// prefix. A token is therefore found however it was batched, paged or packed. Tokens that arrive
// once the cache is full are not stored, and the trainer computes them again. An image's tokens
// have an id of their own in the key.
class ActivationCache {
 public:
  // The result of looking up one training batch: its cache hits and misses.
  struct Lookup {
    const ActivationCache* cache;
    std::vector<int64_t> found;  // each token's row in the cache, or -1
    Tensor rows;                 // `found` on the device, with 0 in place of -1
    PackedBatch missing;         // the tokens that must be computed
    Tensor missing_rows;         // the rows of the missing tokens in the batch
  };

  ActivationCache(const schema::ModelSpec& spec, const schema::Shard& shard,
                  const kernels::Kernels& kernels, bool bfloat16, int64_t capacity);

  // Returns the cache rows of a batch's first tokens, which are fewer than `tokens` if the cache
  // fills up. The `write` functions then store that batch's values.
  [[nodiscard]] Range reserve(int64_t tokens);
  // Lets `look_up` find a batch in the `rows` that were reserved for it. This needs the tokens' ids
  // on the host, so it may follow the writes. Batches must be added in the order of their rows.
  void add_keys(const PackedBatch& batch, Range rows);
  // `block` is an index into `schema::list_blocks`.
  void write(int64_t block, const BlockActivations& activations) const;
  void write_output(const Tensor& residual) const;
  // Does both writes for a whole pass. `tensors` are every block's activations, then the output.
  void write_pass(std::span<const Tensor> tensors) const;
  // Stores next-token logits. `tokens` gives the batch row that each row of `logits` came from.
  void write_logits(std::span<const int64_t> tokens, const Tensor& logits);

  // Returns null if no token of the batch is cached. The tokens in `recomputed` count as missing. A
  // batch that continues an earlier one, as samples continue their prompt, must be looked up after
  // that batch and before its KV cache slots are reused.
  [[nodiscard]] std::unique_ptr<const Lookup> look_up(const PackedBatch& batch,
                                                      std::span<const Range> recomputed = {});
  // A block's activations for the batch. Those that are not `is_cached` are undefined.
  [[nodiscard]] std::vector<Tensor> read(int64_t block, const Lookup& lookup) const;
  [[nodiscard]] Tensor read_output(const Lookup& lookup) const;
  // The next-token logits of the batch rows `tokens`, or an undefined tensor unless all are cached.
  [[nodiscard]] Tensor read_logits(std::span<const int64_t> tokens, const Lookup& lookup) const;

 private:
  // Returns the batch's ids, with a number above every id in place of an image's placeholder.
  [[nodiscard]] std::vector<int64_t> list_key_ids(const PackedBatch& batch);
  // Walks along each sequence of the batch, and gives each token the row that `find(key)` returns.
  template <class Find>
  void walk(const PackedBatch& batch, const Find& find);
  // Copies each of `values` to the newest rows of its table, if that table is defined.
  void fill(std::span<const Tensor> tables, std::span<const Tensor> values) const;

  const kernels::Kernels& kernels_;
  // One table for each activation of each block. A table has `capacity` rows, or is undefined if
  // its activation is not `is_cached`.
  std::vector<std::vector<Tensor>> tables_;
  Tensor outputs_;
  Tensor logits_;
  std::vector<bool> has_logits_;
  Range newest_;                                     // the rows that were reserved last
  std::unordered_map<std::uint64_t, int64_t> rows_;  // the cache row of each token key
  std::vector<int64_t> row_by_slot_;      // the row of the token whose keys are in each KV slot
  std::map<int64_t, int64_t> image_ids_;  // the id that stands for an image, by the image's key
};

}  // namespace rollmesh::model
