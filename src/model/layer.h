#pragma once

#include "model/forward_context.h"
#include "model/linear.h"

namespace rollmesh::model {

kernels::NormOptions norm_of(const schema::ModelSpec& model);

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
  Layer(const schema::ModelSpec& model, const kernels::Kernels& kernels, const Weights& base,
        const Weights& own, const comm::ProcessGroup& tp, schema::ReductionChunks leaves,
        int64_t index);

  // Stores the tokens' keys and values in `kv`, and fills `saved` in.
  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& pass,
                               const kernels::KeyValues& kv, Saved& saved) const;
  // The part of that which makes the queries, keys and values of `saved.projected`.
  void place(const ForwardContext& pass, const kernels::KeyValues& kv, Saved& saved) const;
  // `shared` is null if no other pass reads or wrote `saved.kv`.
  [[nodiscard]] Tensor backward(const Tensor& dy, const ForwardContext& pass, const Saved& saved,
                                const KeyValueGrads* shared) const;

 private:
  struct Heads {
    Tensor queries;
    Tensor keys;
    Tensor values;
  };

  [[nodiscard]] Tensor once(const Tensor& skip) const { return tp_.rank() == 0 ? skip : Tensor(); }
  [[nodiscard]] Tensor sum(const Tensor& part) const { return tp_.all_reduce(part.to(at::kFloat)); }
  [[nodiscard]] Tensor apply(Linear Layer::* matrix, const ForwardContext& pass, const Tensor& x,
                             const Tensor& skip = {}) const;
  // The same for a matrix whose inputs the stage's workers share, with the sum of their parts.
  [[nodiscard]] Tensor contract(Linear Layer::* matrix, const std::vector<Range>& leaves,
                                const ForwardContext& pass, const Tensor& x,
                                const Tensor& skip) const;
  [[nodiscard]] Heads split(const Tensor& projected) const;
  [[nodiscard]] Tensor mlp_backward(const Tensor& dy, const Saved& saved) const;
  [[nodiscard]] Tensor attention_backward(const Tensor& dy, const ForwardContext& pass,
                                          const Saved& saved, const KeyValueGrads* shared) const;

  const schema::ModelSpec& model_;
  const kernels::Kernels& kernels_;
  const comm::ProcessGroup& tp_;
  schema::ReductionChunks leaves_;
  int64_t index_;
  int64_t window_;
  kernels::NormOptions norm_;
  kernels::ActivationOptions activation_;
  kernels::WeightAndBias attention_norm_;
  Linear qkv_;
  kernels::WeightAndBias query_norm_;
  kernels::WeightAndBias key_norm_;
  Linear attention_out_;
  kernels::WeightAndBias mlp_norm_;
  Linear mlp_in_;
  Linear mlp_out_;
};

}  // namespace rollmesh::model
