#pragma once

#include "model/linear.h"
#include "model/pass.h"

namespace rollmesh::model {

kernels::Norm norm_of(const spec::Model& model);

// The gradients, so far, of keys and values that several passes read. Each [slots, heads, size].
struct KeyValueGrads {
  Tensor keys;
  Tensor values;
};

// Attention and then an MLP, each after a norm and added to the residual stream.
//
// Where a stage has several workers, each half yields a part of the stream, or of its gradient, and
// the parts are summed. The first worker's has what went round the half.
class Layer {
 public:
  // What the backward pass needs. Norms and the activation are cheaper to repeat than to keep.
  struct Saved {
    Tensor input;
    Tensor projected;  // queries, keys and values before their norms and rope
    Tensor queries;
    kernels::KeyValues kv;
    Tensor attended;
    Tensor middle;  // the stream between attention and the MLP
    Tensor mlp_in;
  };

  // The arguments are those of `Linear`.
  Layer(const spec::Model& model, const kernels::Kernels& kernels, const Weights& base,
        const Weights& own, const comm::Collectives& tp, spec::Leaves leaves, int64_t index);

  // Stores the tokens' keys and values in `kv`, and fills `saved` in.
  [[nodiscard]] Tensor forward(const Tensor& x, const Pass& pass, const kernels::KeyValues& kv,
                               Saved& saved) const;
  // The part of that which makes the queries, keys and values of `saved.projected`.
  void place(const Pass& pass, const kernels::KeyValues& kv, Saved& saved) const;
  // `shared` is null if no other pass reads or wrote `saved.kv`.
  [[nodiscard]] Tensor backward(const Tensor& dy, const Pass& pass, const Saved& saved,
                                const KeyValueGrads* shared) const;

 private:
  struct Heads {
    Tensor queries;
    Tensor keys;
    Tensor values;
  };

  [[nodiscard]] Tensor once(const Tensor& skip) const { return tp_.index() == 0 ? skip : Tensor(); }
  [[nodiscard]] Tensor sum(const Tensor& part) const { return tp_.sum(part.to(at::kFloat)); }
  [[nodiscard]] Tensor apply(Linear Layer::* matrix, const Pass& pass, const Tensor& x,
                             const Tensor& skip = {}) const;
  // The same for a matrix whose inputs the stage's workers share, with the sum of their parts.
  [[nodiscard]] Tensor contract(Linear Layer::* matrix, const std::vector<Range>& leaves,
                                const Pass& pass, const Tensor& x, const Tensor& skip) const;
  [[nodiscard]] Heads split(const Tensor& projected) const;
  [[nodiscard]] Tensor mlp_backward(const Tensor& dy, const Saved& saved) const;
  [[nodiscard]] Tensor attention_backward(const Tensor& dy, const Pass& pass, const Saved& saved,
                                          const KeyValueGrads* shared) const;

  const spec::Model& model_;
  const kernels::Kernels& kernels_;
  const comm::Collectives& tp_;
  spec::Leaves leaves_;
  int64_t index_;
  int64_t window_;
  kernels::Norm norm_;
  kernels::Activation activation_;
  kernels::Affine attention_norm_;
  Linear qkv_;
  kernels::Affine query_norm_;
  kernels::Affine key_norm_;
  Linear attention_out_;
  kernels::Affine mlp_norm_;
  Linear mlp_in_;
  Linear mlp_out_;
};

}  // namespace rollmesh::model
