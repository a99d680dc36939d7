#pragma once

#include <map>
#include <set>

#include "kernels/cuda/varlen.h"

namespace rollmesh::kernels::cuda {

// Passes that feed one token of each sequence, as CUDA graphs. Starting a small model's operators
// one by one takes longer than running them.
//
// A graph's shapes and addresses are fixed. So a pass is padded to a power of two of sequences and
// of keys, and all that differs between two passes is copied into the graph's own tensors.
class Graphs {
 public:
  // A forward pass whose attention reads these indices.
  using Indexed = std::function<Tensor(std::span<const Segment>, const std::vector<Tensor>& rows,
                                       const Varlens&)>;

  Graphs(const kernels::Kernels& kernels, GraphCapture capture, std::set<int64_t> windows,
         ForwardFn plain, Indexed indexed);

  // Undefined for a pass that has no graph, or none yet. A graph's first replay is compared with
  // `plain`, and throws if they differ.
  Tensor run(std::span<const Segment> segments, const std::vector<Tensor>& rows);

 private:
  struct Graph {
    std::vector<Segment> segments;
    std::vector<Tensor> rows;
    Varlens varlens;
    Tensor output;
    std::function<void()> replay;
    int64_t sightings = 0;
    bool is_checked = false;

    void load(const std::vector<Tensor>& new_rows, const Varlens& new_varlens) const;
  };

  const kernels::Kernels& kernels_;
  GraphCapture capture_;
  std::set<int64_t> windows_;
  ForwardFn plain_;
  Indexed indexed_;
  std::map<std::vector<int64_t>, Graph> graphs_;  // by their sizes
};

}  // namespace rollmesh::kernels::cuda
