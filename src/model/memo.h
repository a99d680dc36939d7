#pragma once

#include <unordered_map>

#include "model/layer.h"

namespace rollmesh::model {

// The activations of the tokens that a sampler has fed, for the trainer to take in place of a
// forward pass. They hold until the weights change.
//
// A token is known by its id and the token before it, so it is found however it was batched, paged
// or packed. Tokens that came once the memo was full are not known, and are computed again.
class Memo {
 public:
  // What a pass for training finds here.
  struct Recall {
    const Memo* memo;
    Tensor rows;       // for each token; any row for one that is not known
    Packed rest;       // those that are not
    Tensor rest_rows;  // and where they are in the pass
  };

  // `part` is the shard's model.
  Memo(const spec::Model& part, const kernels::Kernels& kernels, int64_t capacity);

  // Gives rows to as many of a pass's first tokens as there is room for.
  Range add(const Packed& packed);
  void write(int64_t layer, Range rows, const Layer::Saved& saved) const;
  void write_output(Range rows, const Tensor& stream) const;

  // Passes must come in the order in which they write their keys. Nothing if no token is known.
  [[nodiscard]] std::optional<Recall> recall(const Packed& packed);
  // All but the queries, keys and values, which follow from `projected`.
  [[nodiscard]] Layer::Saved read(int64_t layer, const Recall& recall) const;
  [[nodiscard]] Tensor read_output(const Recall& recall) const;
  // Writes the rows of the tokens that were not known.
  static void complete(const Layer::Saved& saved, const Layer::Saved& rest, const Recall& recall);

 private:
  // Gives each token the row that `find(key)` returns.
  template <class Find>
  void walk(const Packed& packed, const Find& find);
  [[nodiscard]] Tensor gather(const Tensor& table, const Recall& recall) const;

  const kernels::Kernels& kernels_;
  std::vector<int64_t> widths_;
  std::vector<Tensor> layers_;  // each [capacity, all widths]
  Tensor outputs_;
  int64_t size_ = 0;
  std::unordered_map<std::uint64_t, int64_t> rows_;
  std::vector<int64_t> by_slot_;  // the row of the token whose keys are there
};

}  // namespace rollmesh::model
