#pragma once

#include <unordered_map>

#include "model/layer.h"

namespace rollmesh::model {

// The activations of the tokens that a sampler has fed, for the trainer to take in place of a
// forward pass. They hold until the weights change.
//
// A token is known by its id and the token before it, so it is found however it was batched, paged
// or packed. Tokens that came once the memo was full are not known, and are computed again.
class ActivationCache {
 public:
  // What a pass for training finds here.
  struct Lookup {
    const ActivationCache* memo;
    std::vector<int64_t> found;  // each token's row, if it is known
    Tensor rows;                 // the same, with any row for one that is not
    PackedBatch rest;            // those that are not
    Tensor rest_rows;            // and where they are in the pass
  };

  // `part` is the shard's model.
  ActivationCache(const schema::ModelSpec& part, bool has_head, const kernels::Kernels& kernels,
                  int64_t capacity);

  // Gives rows to as many of a pass's first tokens as there is room for. The writes are of that
  // pass.
  void add(const PackedBatch& packed);
  void write(int64_t layer, const Layer::Saved& saved) const;
  void write_output(const Tensor& stream) const;
  void write_logits(std::span<const int64_t> tokens, const Tensor& logits);

  // Passes must come in the order in which they write their keys. Null if no token is known. The
  // pass's tokens in `recomputed` count as not known.
  [[nodiscard]] std::unique_ptr<const Lookup> look_up(const PackedBatch& packed,
                                                      std::span<const Range> recomputed = {});
  // All but the queries, keys and values, which follow from `projected`.
  [[nodiscard]] Layer::Saved read(int64_t layer, const Lookup& recall) const;
  [[nodiscard]] Tensor read_projected(int64_t layer, const Lookup& recall) const;
  [[nodiscard]] Tensor read_output(const Lookup& recall) const;
  // Undefined unless all of these tokens of the pass have theirs.
  [[nodiscard]] Tensor read_logits(std::span<const int64_t> tokens, const Lookup& recall) const;
  // Writes the rows of the tokens that were not known.
  static void complete(const Layer::Saved& saved, const Layer::Saved& rest, const Lookup& recall);

 private:
  // Gives each token the row that `find(key)` returns.
  template <class Find>
  void walk(const PackedBatch& packed, const Find& find);
  [[nodiscard]] Tensor gather(const Tensor& table, const Tensor& rows) const;
  void fill(const Tensor& table, const Tensor& values) const;

  const kernels::Kernels& kernels_;
  std::vector<Layer::Saved> layers_;  // with a row for each token that there is room for
  Tensor outputs_;
  Tensor logits_;
  std::vector<bool> has_logits_;
  Range newest_;  // the rows of the last pass
  std::unordered_map<std::uint64_t, int64_t> rows_;
  std::vector<int64_t> by_slot_;  // the row of the token whose keys are there
};

}  // namespace rollmesh::model
