#pragma once

#include <map>
#include <set>

#include "kernels/cuda/varlen.h"

namespace rollmesh::kernels::cuda {

// Runs decode passes, which have one token per sequence, as CUDA graphs. For a small model,
// launching the kernels one by one takes longer than running them.
//
// A graph's shapes and addresses are fixed. So the numbers of sequences and of keys are padded to
// powers of two, and all inputs that differ between passes are copied into the graph's own tensors.
class DecodeGraphs {
 public:
  // A forward pass whose attention takes its index tensors from the last argument, and so uploads
  // nothing while it is captured.
  using VarlenForwardFn =
      std::function<Tensor(std::span<const Segment>, const std::vector<Tensor>& token_inputs,
                           const VarlenBatchesByWindow&)>;

  DecodeGraphs(const kernels::Kernels& kernels, GraphCapture capture, std::set<int64_t> windows,
               ForwardFn eager, VarlenForwardFn varlen_forward);

  // Returns the pass's output, or an undefined tensor if the caller must run the pass eagerly. That
  // is so if it is not a decode pass, is too large, or has a shape that was not captured before.
  // Throws if a graph's first replay differs from the eager pass.
  Tensor run(std::span<const Segment> segments, const std::vector<Tensor>& token_inputs);

 private:
  // One captured graph, with the static tensors that it reads and writes.
  struct Graph {
    std::vector<Segment> segments;
    std::vector<Tensor> token_inputs;
    VarlenBatchesByWindow varlens;
    Tensor output;
    std::function<void()> replay;
    int64_t times_seen = 0;
    bool is_checked = false;

    // Copies a new pass's inputs into the static tensors.
    void load(const std::vector<Tensor>& new_token_inputs,
              const VarlenBatchesByWindow& new_varlens) const;
  };

  const kernels::Kernels& kernels_;
  GraphCapture capture_;
  std::set<int64_t> windows_;
  ForwardFn eager_;
  VarlenForwardFn varlen_forward_;
  std::map<std::vector<int64_t>, Graph> graphs_;  // by padded shape
};

}  // namespace rollmesh::kernels::cuda
