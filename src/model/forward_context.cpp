#include "model/forward_context.h"

#include <cmath>

namespace rollmesh::model {
namespace {

// The values are computed one at a time, because ATen's cosine of a value depends on where in the
// tensor the value lies.
RopeTable make_rope_table(const kernels::Kernels& kernels, const std::vector<float>& frequencies,
                          const std::vector<int64_t>& positions) {
  std::vector<float> cosines;
  std::vector<float> sines;
  for (const int64_t position : positions) {
    for (const float frequency : frequencies) {
      const float angle = static_cast<float>(position) * frequency;
      cosines.push_back(std::cos(angle));
      sines.push_back(std::sin(angle));
    }
  }
  return {kernels.upload(cosines).view({std::ssize(positions), -1}),
          kernels.upload(sines).view({std::ssize(positions), -1})};
}

}  // namespace

ForwardContext::ForwardContext(const schema::ModelSpec& spec, const kernels::Kernels& kernels,
                               const PackedBatch& batch)
    : segments(batch.segments), ids(kernels.upload(batch.ids)) {
  std::vector<int64_t> host_positions;
  std::vector<int64_t> host_slots;
  for (const kernels::Segment& segment : segments) {
    int64_t position = segment.first_position();
    for (const int64_t slot : segment.last_slots(segment.queries.size)) {
      host_positions.push_back(position++);
      host_slots.push_back(slot);
    }
  }
  positions = kernels.upload(host_positions);
  slots = kernels.upload(host_slots);
  for (const std::vector<float>& frequencies : spec.architecture->ropes)
    ropes.push_back(make_rope_table(kernels, frequencies, host_positions));
}

std::vector<Tensor> ForwardContext::block_inputs() const {
  std::vector<Tensor> inputs = {slots};
  for (const auto& [cos, sin] : ropes) inputs.insert(inputs.end(), {cos, sin});
  return inputs;
}

ForwardContext ForwardContext::from_block_inputs(std::span<const kernels::Segment> segments,
                                                 std::span<const Tensor> inputs) {
  ForwardContext context;
  context.segments.assign(segments.begin(), segments.end());
  context.slots = inputs.front();
  for (std::size_t at = 1; at < inputs.size(); at += 2)
    context.ropes.push_back({inputs[at], inputs[at + 1]});
  return context;
}

}  // namespace rollmesh::model
