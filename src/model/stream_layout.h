#pragma once

#include <ATen/core/Tensor.h>

#include "schema/parallel/shard.h"

namespace rollmesh::model {

// The columns of the stream, which is the tensor that enters a shard's layers. It is the residual
// stream, followed by any per-layer inputs (see `schema::PerLayerInputSpec`) of the shard's layers
// and of the later ones. The stream's gradient has the same columns.
class StreamLayout {
 public:
  StreamLayout(const schema::ModelSpec& spec, const schema::Shard& shard)
      : hidden_(spec.hidden()),
        width_(spec.stream_width(0) - spec.stream_width(1)),
        own_end_(hidden_ + (shard.layers.size * width_)) {}

  [[nodiscard]] bool has_layer_inputs() const { return width_ > 0; }
  // Returns the residual stream, with contiguous rows.
  [[nodiscard]] at::Tensor residual(const at::Tensor& stream) const {
    return has_layer_inputs() ? stream.narrow(1, 0, hidden_).contiguous() : stream;
  }
  // Returns a view of the input of the shard's `layer`, or nothing if the model has no such inputs.
  [[nodiscard]] at::Tensor layer_input(const at::Tensor& stream, int64_t layer) const {
    return has_layer_inputs() ? stream.narrow(1, hidden_ + (layer * width_), width_) : at::Tensor();
  }
  // Returns the next shard's stream: `residual`, and the inputs that this shard has not used.
  [[nodiscard]] at::Tensor pass_on(const at::Tensor& residual, const at::Tensor& stream) const;
  // Takes the gradient of the next shard's stream, and returns one for this shard's, in which the
  // inputs of this shard's layers have zeros.
  [[nodiscard]] at::Tensor widen_grad(const at::Tensor& grad) const;

 private:
  int64_t hidden_;
  int64_t width_;    // of one layer's input
  int64_t own_end_;  // the column after the inputs of the shard's layers
};

}  // namespace rollmesh::model
