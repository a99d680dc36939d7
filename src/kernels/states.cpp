#include "kernels/states.h"

#include <algorithm>
#include <map>

namespace rollmesh::kernels {
namespace {

// A backward pass holds the gradient of a whole state for each segment that it runs at one time.
constexpr int64_t max_backward_segments = 32;

// Puts each segment in the first wave after those of the earlier segments that it conflicts with.
std::vector<std::vector<StateSegment>> sort_into_waves(const std::vector<StateSegment>& segments) {
  std::vector<std::vector<StateSegment>> waves;
  // For each slot, the first wave that may read it, and the first that may write it.
  std::map<int64_t, int64_t> readable;
  std::map<int64_t, int64_t> writable;
  for (const StateSegment& segment : segments) {
    const auto [from, to] = segment.slots;
    const int64_t wave = std::max(readable[from], writable[to]);
    if (from != no_state) writable[from] = std::max(writable[from], wave + 1);
    if (to != no_state) readable[to] = writable[to] = wave + 1;
    if (wave == std::ssize(waves)) waves.emplace_back();
    waves[wave].push_back(segment);
  }
  return waves;
}

// Moves the gradient of some segments' states from the slots that they end in to those that they
// start from.
void pass_grads_on(const Kernels& kernels, std::span<const StateSegment> segments,
                   const Tensor& initial_grads, const Tensor& state_grad) {
  for (const StateSegment& segment : segments) {
    if (segment.slots.to != no_state) state_grad.select(1, segment.slots.to).zero_();
  }
  for (int64_t first = 0, end = 0; first < std::ssize(segments); first = end) {
    const int64_t from = segments[first].slots.from;
    // A GPU saves launches by summing a prompt's samples at once. On a CPU, the order of that sum
    // would depend on the number of threads.
    for (end = first + 1;
         !kernels.is_on_host() && end < std::ssize(segments) && segments[end].slots.from == from;)
      ++end;
    if (from == no_state) continue;
    state_grad.select(1, from).add_(end == first + 1 ? initial_grads.select(1, first)
                                                     : initial_grads.slice(1, first, end).sum(1));
  }
}

}  // namespace

StateMetadata Kernels::plan_states(std::vector<StateSegment> segments, int64_t graph_rows) const {
  for (int64_t row = std::ssize(segments); row < graph_rows; ++row) segments.push_back({{row, 1}});
  StateMetadata metadata;
  for (const std::vector<StateSegment>& wave : sort_into_waves(segments)) {
    metadata.waves.push_back({std::ssize(metadata.segments), std::ssize(wave)});
    metadata.segments.insert(metadata.segments.end(), wave.begin(), wave.end());
  }
  for (const auto& [rows, slots] : segments)
    metadata.slots = std::max({metadata.slots, slots.from + 1, slots.to + 1});
  if (!is_on_host())
    metadata.table =
        upload_bytes(std::as_bytes(std::span(metadata.segments)), at::kLong).view({-1, 4});
  return metadata;
}

void run_waves_backward(const Kernels& kernels, const StateMetadata& metadata,
                        const Tensor& state_grad, SegmentsBackward backward) {
  for (auto wave = metadata.waves.rbegin(); wave != metadata.waves.rend(); ++wave) {
    for (int64_t first = wave->first; first < wave->end(); first += max_backward_segments) {
      const Range part = intersect({first, max_backward_segments}, *wave);
      const Tensor initial_grads =
          kernels.empty({state_grad.size(0), part.size, state_grad.size(2)}, at::kFloat);
      backward(part, initial_grads);
      pass_grads_on(kernels, std::span(metadata.segments).subspan(part.first, part.size),
                    initial_grads, state_grad);
    }
  }
}

}  // namespace rollmesh::kernels
