#pragma once

#include <map>

#include "model/forward_context.h"

namespace rollmesh::model {

// Runs decoding passes, which have one token per sequence, as CUDA graphs. Launching a pass's
// kernels one by one would take longer than running them.
//
// A graph's shapes and addresses are fixed, so each pass is copied into the padded tensors of the
// graph that serves its shape. The first pass of a shape runs from those tensors without a graph,
// which compiles its kernels, and is captured while the device works on it.
class DecodeGraphs {
 public:
  using Forward = std::function<std::vector<Tensor>(const ForwardContext&, const Tensor& residual)>;

  // `forward` must read nothing that changes between passes, except its arguments and the KV cache.
  // `adapters` are all those that a pass may use.
  DecodeGraphs(const kernels::Kernels& kernels, Forward forward,
               std::span<const Adapter* const> adapters)
      : kernels_(kernels),
        forward_(std::move(forward)),
        adapters_(adapters.begin(), adapters.end()) {}

  [[nodiscard]] static bool can_run(const ForwardContext& context) {
    return context.attention.graph_rows > 0 && context.states.waves.size() <= 1 &&
           context.images.empty();
  }
  // Returns what `forward` would, with rows of padding. The next pass overwrites the results.
  std::vector<Tensor> run(const ForwardContext& context, const Tensor& residual);

 private:
  struct Graph {
    ForwardContext context;
    Tensor residual;
    // These do not own their memory, so that all graphs can share the same.
    std::vector<Tensor> outputs;
    std::function<void()> replay;
  };

  // Returns the context with an entry in `adapted` for each adapter, unless it uses none. One graph
  // then serves every mix of adapters.
  [[nodiscard]] ForwardContext with_all_adapters(ForwardContext context) const;
  [[nodiscard]] Graph allocate(const ForwardContext& context, const Tensor& residual) const;

  const kernels::Kernels& kernels_;
  Forward forward_;
  std::vector<const Adapter*> adapters_;
  std::map<std::vector<int64_t>, Graph> graphs_;  // by padded shape
};

}  // namespace rollmesh::model
