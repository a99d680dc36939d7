#pragma once

#include <memory>
#include <vector>

#include "model/layer.h"

namespace rollmesh::model {

// Keys and values, for each layer.
using Cache = std::vector<kernels::KeyValues>;

// Lets passes read the keys of an earlier one, whose backward pass must then come after theirs.
// Each vector has an entry per layer, or none for a pass that stands alone.
struct SharedKeys {
  Cache cache;
  std::vector<KeyValueGrads> grads;
};

// What a forward pass leaves for its backward pass.
struct Tape {
  Pass pass;
  SharedKeys shared;
  bool recompute;  // each layer has kept its input alone
  std::vector<Layer::Saved> layers;
  Tensor output;
};

// Told of each layer, from the last, once a backward pass has added its matrices' gradients.
using AfterLayer = std::function<void(int64_t layer)>;

// The one model definition, for sampling, scoring and training: from token ids to the residual
// stream after the last layer, [tokens, hidden]. `Head` takes it from there.
class Decoder {
 public:
  Decoder(spec::Model model, std::shared_ptr<const kernels::Kernels> kernels, Storage storage,
          comm::Collectives replicas = {});
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  [[nodiscard]] const spec::Model& model() const { return model_; }
  [[nodiscard]] const kernels::Kernels& kernels() const { return *kernels_; }
  [[nodiscard]] const Weights& weights() const { return weights_; }
  Weights& weights() { return weights_; }

  [[nodiscard]] Cache make_cache(int64_t slots) const;
  [[nodiscard]] SharedKeys make_shared_keys(int64_t slots) const;

  // With no cache, `packed` holds whole sequences, and a token's slot is its row.
  [[nodiscard]] Tensor forward(const Packed& packed, const Cache& cache = {}) const;
  [[nodiscard]] Tape record(const Packed& packed, bool recompute, const SharedKeys& shared) const;

  // Adds to the weights' gradients, given that of the tape's output.
  void backward(Tape tape, Tensor grad, const AfterLayer& after_layer) const;

 private:
  [[nodiscard]] kernels::KeyValues make_key_values(int64_t slots) const;
  [[nodiscard]] Tensor run_layer(std::size_t index, const Tensor& x, const Pass& pass,
                                 const Cache& cache, Layer::Saved& saved) const;
  [[nodiscard]] Tensor embed(const Pass& pass) const;

  spec::Model model_;
  std::shared_ptr<const kernels::Kernels> kernels_;
  Weights weights_;
  kernels::Parameter embedding_;
  kernels::Parameter positions_;
  std::vector<Layer> layers_;
};

}  // namespace rollmesh::model
