#include "kernels/cuda/graphs.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include <bit>

#include "kernels/cuda/check.h"

namespace rollmesh::kernels::cuda {
namespace {

// Beyond these, the operators take longer to run than to start.
constexpr int64_t most_sequences = 256;
constexpr int64_t most_keys = int64_t{256} * 1024;
// Recording takes as long as a few passes, which a size that comes only once or twice would not
// repay.
constexpr int64_t sightings_before_recording = 3;
// Padding can change how a product is cut, and so how bfloat16 rounds in every layer.
constexpr double replay_tolerance = 0.05;

int64_t bucket_of(int64_t size) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(size)));
}

// The last sequence is fed again, which writes the same keys to the same slot.
std::vector<Segment> pad_segments(std::span<const Segment> segments) {
  std::vector<Segment> padded(segments.begin(), segments.end());
  while (std::ssize(padded) < bucket_of(std::ssize(segments)))
    padded.push_back({{std::ssize(padded), 1}, segments.back().keys});
  return padded;
}

std::vector<Tensor> pad_rows(const std::vector<Tensor>& rows) {
  const int64_t count = rows.front().size(0);
  const Tensor order =
      at::arange(bucket_of(count), rows.front().options().dtype(at::kLong)).clamp_max_(count - 1);
  std::vector<Tensor> padded;
  for (const Tensor& tensor : rows)
    padded.push_back(tensor.defined() ? tensor.index_select(0, order) : tensor);
  return padded;
}

// The spare keys come after the last sequence's, and nothing reads them.
void pad_keys(Varlen& varlen) {
  const int64_t keys = varlen.slots.size(0);
  varlen.slots = at::constant_pad_nd(varlen.slots, {0, bucket_of(keys) - keys});
  varlen.most_keys = bucket_of(varlen.most_keys);
}

}  // namespace

Graphs::Graphs(const kernels::Kernels& kernels, GraphCapture capture, std::set<int64_t> windows,
               ForwardFn plain, Indexed indexed)
    : kernels_(kernels),
      capture_(std::move(capture)),
      windows_(std::move(windows)),
      plain_(std::move(plain)),
      indexed_(std::move(indexed)) {}

void Graphs::Graph::load(const std::vector<Tensor>& new_rows, const Varlens& new_varlens) const {
  for (std::size_t index = 0; index < rows.size(); ++index) {
    if (rows[index].defined()) rows[index].copy_(new_rows[index]);
  }
  for (const auto& [window, own] : varlens) {
    own.front().slots.copy_(new_varlens.at(window).front().slots);
    own.front().key_ends.copy_(new_varlens.at(window).front().key_ends);
  }
}

Tensor Graphs::run(std::span<const Segment> segments, const std::vector<Tensor>& rows) {
  const int64_t count = std::ssize(segments);
  if (count > most_sequences || rows.front().size(0) != count) return {};
  std::vector<Segment> padded = pad_segments(segments);
  int64_t keys = 0;
  for (const Segment& segment : padded) keys += segment.length();
  if (keys > most_keys) return {};
  std::vector<int64_t> sizes = {std::ssize(padded)};
  Varlens varlens;
  for (const int64_t window : windows_) {
    std::vector<Varlen>& calls = varlens[window] =
        list_varlens(kernels_, padded, window, most_keys);
    pad_keys(calls.front());
    sizes.insert(sizes.end(), {calls.front().slots.size(0), calls.front().most_keys});
  }

  Graph& graph = graphs_[sizes];
  if (!graph.replay) {
    if (graph.sightings++ < sightings_before_recording) return {};
    graph = {std::move(padded), pad_rows(rows), std::move(varlens)};
    graph.replay = capture_(
        [this, &graph] { graph.output = indexed_(graph.segments, graph.rows, graph.varlens); });
    return {};
  }
  graph.load(pad_rows(rows), varlens);
  graph.replay();
  Tensor output = graph.output.narrow(0, 0, count).clone();
  if (std::exchange(graph.is_checked, true)) return output;
  // On other tokens than were recorded, so that a value which is wrongly fixed in it shows.
  Tensor expected = plain_(segments, rows);
  compare({output}, {expected}, replay_tolerance);
  return expected;
}

}  // namespace rollmesh::kernels::cuda
