#pragma once

#include <memory>
#include <vector>

#include "model/layer.h"

namespace rollmesh::model {

// Keys and values, for each layer.
using Cache = std::vector<kernels::KeyValues>;

// What a forward pass leaves for its backward pass.
struct Tape {
  Pass pass;
  bool recompute;  // each layer has kept its input alone
  std::vector<Layer::Saved> layers;
  Tensor output;
};

// The one model definition, for sampling, scoring and training: from token ids to the residual
// stream after the last layer, [tokens, hidden]. `Head` takes it from there.
class Decoder {
 public:
  Decoder(spec::Model model, std::shared_ptr<const kernels::Kernels> kernels, const Source& source,
          Storage storage);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  [[nodiscard]] const spec::Model& model() const { return model_; }
  [[nodiscard]] const kernels::Kernels& kernels() const { return *kernels_; }
  [[nodiscard]] const Weights& weights() const { return weights_; }
  Weights& weights() { return weights_; }

  [[nodiscard]] Cache make_cache(int64_t slots) const;

  // Continues sequences whose earlier keys are in `cache`.
  [[nodiscard]] Tensor extend(const Packed& packed, const Cache& cache) const;

  // In these two, `packed` holds whole sequences, and a token's slot is its row.
  [[nodiscard]] Tensor forward(const Packed& packed) const;
  [[nodiscard]] Tape record(const Packed& packed, bool recompute) const;

  // Adds to the weights' gradients, given that of the tape's output.
  void backward(Tape tape, Tensor grad) const;

 private:
  [[nodiscard]] kernels::KeyValues make_key_values(int64_t slots) const;
  [[nodiscard]] Tensor embed(const Pass& pass) const;

  spec::Model model_;
  std::shared_ptr<const kernels::Kernels> kernels_;
  Weights weights_;
  kernels::Parameter embedding_;
  kernels::Parameter positions_;
  std::vector<Layer> layers_;
};

}  // namespace rollmesh::model
