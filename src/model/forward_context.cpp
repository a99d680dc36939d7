#include "model/forward_context.h"

namespace rollmesh::model {

ForwardContext::ForwardContext(const kernels::Kernels& kernels, RopeCache& rope_cache,
                               const PackedBatch& batch,
                               const std::optional<schema::ImageSpec>& image_spec)
    : attention(kernels.plan_attention(cut_at_bidirectional_images(batch))),
      ids(kernels.upload(batch.ids)) {
  std::vector<int64_t> host_positions;
  std::vector<int64_t> host_slots;
  int64_t longest = 0;
  for (const kernels::Segment& segment : batch.segments) {
    int64_t position = segment.first_position();
    for (const int64_t slot : segment.last_slots(segment.queries.size)) {
      host_positions.push_back(position++);
      host_slots.push_back(slot);
    }
    longest = std::max(longest, position);
  }
  positions = kernels.upload(host_positions);
  slots = kernels.upload(host_slots);
  Tensor rope_positions = positions;
  if (const std::vector<int64_t> on_axes = list_rope_positions(batch); !on_axes.empty()) {
    if (!image_spec || image_spec->rope_axes.empty())
      throw std::logic_error("an image has a grid, but the model's RoPE has one axis");
    rope_positions = kernels.upload(on_axes).view({-1, 3}).index_select(
        1, kernels.upload(image_spec->rope_axes));
  }
  ropes = rope_cache.look_up(rope_positions, longest);
}

}  // namespace rollmesh::model
