#include "model/pass.h"

#include <algorithm>
#include <cmath>

namespace rollmesh::model {

Pass::Pass(const spec::Model& model, const kernels::Kernels& kernels, const Packed& packed)
    : segments(packed.segments), ids(kernels.upload(packed.ids)) {
  std::vector<int64_t> host_positions;
  std::vector<int64_t> host_slots;
  for (const kernels::Segment& segment : segments) {
    const int64_t first = segment.first_position();
    int64_t start = 0;  // the position of a run's first key
    for (const Range& run : segment.keys) {
      for (int64_t at = std::max<int64_t>(0, first - start); at < run.size; ++at) {
        host_positions.push_back(start + at);
        host_slots.push_back(run.first + at);
      }
      start += run.size;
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
