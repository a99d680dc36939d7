#include "model/forward_context.h"

#include <cmath>

namespace rollmesh::model {

ForwardContext::ForwardContext(const schema::ModelSpec& model, const kernels::Kernels& kernels,
                               const PackedBatch& packed)
    : segments(packed.segments), ids(kernels.upload(packed.ids)) {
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
  if (!model.has_rope()) return;

  // A value at a time: ATen's cosine of a value depends on where in the tensor it lies.
  std::vector<float> cosines;
  std::vector<float> sines;
  for (const int64_t position : host_positions) {
    for (const float frequency : model.rope_frequencies) {
      const float angle = static_cast<float>(position) * frequency;
      cosines.push_back(std::cos(angle));
      sines.push_back(std::sin(angle));
    }
  }
  cos = kernels.upload(cosines).view({ids.size(0), -1});
  sin = kernels.upload(sines).view({ids.size(0), -1});
}

}  // namespace rollmesh::model
