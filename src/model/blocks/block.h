#pragma once

#include <memory>
#include <vector>

#include "model/forward_context.h"
#include "model/modules/module_context.h"

namespace rollmesh::model {

// A block's part of the KV cache, or the gradient of that: the tensors of its `StateSpec`, each
// [heads, slots, head size]. It is empty for a block that keeps no state.
using BlockState = std::vector<Tensor>;

// What one forward pass through a block leaves for its backward pass.
struct BlockActivations {
  // One for each activation of the block's footprint, with a row per token. Training drops those
  // that are not `is_saved`.
  std::vector<Tensor> tensors;
  BlockState state;
};

// Computes one kind of `schema::BlockSpec` on this rank: a mixer such as attention, or a
// feed-forward part. `ResidualBlock` adds the norms and the residual connection around it.
//
// A new block only needs `forward`. The other two functions have defaults that are right but slow.
class Block {
 public:
  Block(const schema::BlockKind& spec, ModuleContext context)
      : spec_(spec), context_(std::move(context)) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  // Returns the block's output for the normed input `x`, summed over tp, plus `skip` if that is
  // defined. It writes the tokens' slots of `activations.state`, and sets the block's own tensors.
  [[nodiscard]] virtual Tensor forward(const Tensor& x, const Tensor& skip,
                                       const ForwardContext& context,
                                       BlockActivations& activations) const = 0;

  // Adds to the weights' gradients, and returns this rank's term of the gradient of `x`.
  //
  // `state_grads` is empty unless several passes share the state. It then holds the gradient from
  // the later passes that read the state. The block consumes and zeroes its own tokens' slots, and
  // adds to the slots that it read of earlier passes.
  //
  // The default repeats `forward` in float32 on the reference kernels, under autograd. That is
  // right for any block whose only collective is the sum of its output.
  [[nodiscard]] virtual Tensor backward(const Tensor& dy, const Tensor& x,
                                        const ForwardContext& context,
                                        const BlockActivations& activations,
                                        const BlockState& state_grads) const;

  // Given the activations that are `is_cached`, rebuilds the others and writes the tokens' state,
  // as `forward` would. The default returns false, and the caller then runs `forward` for the
  // state.
  virtual bool restore(const ForwardContext& /*context*/, BlockActivations& /*activations*/) const {
    return false;
  }

 protected:
  [[nodiscard]] const kernels::Kernels& kernels() const { return context_.kernels; }

 private:
  const schema::BlockKind& spec_;
  ModuleContext context_;
};

// The block keeps a reference to `spec`.
std::unique_ptr<Block> make_block(const schema::BlockKind& spec, const ModuleContext& context);

}  // namespace rollmesh::model
