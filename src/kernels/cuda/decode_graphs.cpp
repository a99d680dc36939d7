#include "kernels/cuda/decode_graphs.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include <bit>

#include "kernels/cuda/self_check.h"

namespace rollmesh::kernels::cuda {
namespace {

// Larger passes run eagerly, since their kernels take longer to run than to launch.
constexpr int64_t max_graph_sequences = 256;
constexpr int64_t max_graph_keys = int64_t{256} * 1024;
// A shape runs eagerly this many times before it is captured. Capturing costs as much as a few
// passes, which a rare shape would not repay.
constexpr int64_t eager_runs_before_capture = 3;
// The tolerance is loose because padding can change how a GEMM is tiled, and so how bfloat16 rounds
// in every layer.
constexpr double replay_tolerance = 0.05;

int64_t padded_size(int64_t size) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(size)));
}

// Pads the batch to a power of two by repeating its last sequence. The repeats are harmless, since
// they write the same keys and values to the same slot.
std::vector<Segment> pad_segments(std::span<const Segment> segments) {
  std::vector<Segment> padded(segments.begin(), segments.end());
  while (std::ssize(padded) < padded_size(std::ssize(segments)))
    padded.push_back({{std::ssize(padded), 1}, segments.back().keys});
  return padded;
}

// Pads each per-token input to match `pad_segments`, by repeating its last row.
std::vector<Tensor> pad_token_inputs(const std::vector<Tensor>& token_inputs) {
  const int64_t count = token_inputs.front().size(0);
  const Tensor indices =
      at::arange(padded_size(count), token_inputs.front().options().dtype(at::kLong))
          .clamp_max_(count - 1);
  std::vector<Tensor> padded;
  for (const Tensor& tensor : token_inputs)
    padded.push_back(tensor.defined() ? tensor.index_select(0, indices) : tensor);
  return padded;
}

// Pads the gathered keys to a power of two. The padding follows the last sequence's keys, so no
// query attends to it.
void pad_keys(VarlenBatch& varlen) {
  const int64_t keys = varlen.slots.size(0);
  varlen.slots = at::constant_pad_nd(varlen.slots, {0, padded_size(keys) - keys});
  varlen.max_seqlen_k = padded_size(varlen.max_seqlen_k);
}

}  // namespace

DecodeGraphs::DecodeGraphs(const kernels::Kernels& kernels, GraphCapture capture,
                           std::set<int64_t> windows, ForwardFn eager,
                           VarlenForwardFn varlen_forward)
    : kernels_(kernels),
      capture_(std::move(capture)),
      windows_(std::move(windows)),
      eager_(std::move(eager)),
      varlen_forward_(std::move(varlen_forward)) {}

void DecodeGraphs::Graph::load(const std::vector<Tensor>& new_token_inputs,
                               const VarlenBatchesByWindow& new_varlens) const {
  for (std::size_t index = 0; index < token_inputs.size(); ++index) {
    if (token_inputs[index].defined()) token_inputs[index].copy_(new_token_inputs[index]);
  }
  for (const auto& [window, batches] : varlens) {
    batches.front().slots.copy_(new_varlens.at(window).front().slots);
    batches.front().cu_seqlens_k.copy_(new_varlens.at(window).front().cu_seqlens_k);
  }
}

Tensor DecodeGraphs::run(std::span<const Segment> segments,
                         const std::vector<Tensor>& token_inputs) {
  const int64_t count = std::ssize(segments);
  if (count > max_graph_sequences || token_inputs.front().size(0) != count) return {};
  std::vector<Segment> padded = pad_segments(segments);
  int64_t keys = 0;
  for (const Segment& segment : padded) keys += segment.length();
  if (keys > max_graph_keys) return {};
  std::vector<int64_t> sizes = {std::ssize(padded)};
  VarlenBatchesByWindow varlens;
  for (const int64_t window : windows_) {
    std::vector<VarlenBatch>& batches = varlens[window] =
        make_varlen_batches(kernels_, padded, window, max_graph_keys);
    pad_keys(batches.front());
    sizes.insert(sizes.end(), {batches.front().slots.size(0), batches.front().max_seqlen_k});
  }

  Graph& graph = graphs_[sizes];
  if (!graph.replay) {
    if (graph.times_seen++ < eager_runs_before_capture) return {};
    graph = {std::move(padded), pad_token_inputs(token_inputs), std::move(varlens)};
    graph.replay = capture_([this, &graph] {
      graph.output = varlen_forward_(graph.segments, graph.token_inputs, graph.varlens);
    });
    return {};
  }
  graph.load(pad_token_inputs(token_inputs), varlens);
  graph.replay();
  Tensor output = graph.output.narrow(0, 0, count).clone();
  if (std::exchange(graph.is_checked, true)) return output;
  // The first replay is checked on different inputs from those captured, which exposes any value
  // that was wrongly baked into the graph.
  Tensor expected = eager_(segments, token_inputs);
  require_close({output}, {expected}, replay_tolerance);
  return expected;
}

}  // namespace rollmesh::kernels::cuda
