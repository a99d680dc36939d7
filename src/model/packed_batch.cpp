#include "model/packed_batch.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <stdexcept>

#include "base/ranges.h"

namespace rollmesh::model {
namespace {

using kernels::Segment;
using schema::ImageSpan;

Range query_positions(const Segment& segment) {
  return {segment.first_position(), segment.queries.size};
}

// Returns the part of a segment whose queries are at `positions`.
Segment cut_segment(const Segment& whole, Range positions, bool is_bidirectional) {
  return {
      .queries = {whole.queries.first + positions.first - whole.first_position(), positions.size},
      .keys = first_values(whole.keys, positions.end()),
      .is_bidirectional = is_bidirectional};
}

// An image's tokens lie on a grid that starts at the image's position. The text after the image
// continues from the end of the grid's longer side.
std::array<int64_t, 3> find_rope_position(std::span<const ImageSpan> spans, int64_t index) {
  int64_t saved = 0;
  for (const ImageSpan& span : spans) {
    const int64_t width = span.grid_width;
    if (width == 0 || index < span.tokens.first) continue;
    if (index < span.tokens.end()) {
      const int64_t start = span.tokens.first - saved;
      const int64_t cell = index - span.tokens.first;
      return {start, start + (cell / width), start + (cell % width)};
    }
    saved += span.tokens.size - std::max(width, span.tokens.size / width);
  }
  return {index - saved, index - saved, index - saved};
}

}  // namespace

void PackedBatch::add_images(std::span<const ImageSpan> spans) {
  if (spans.empty()) return;
  const Range positions = query_positions(segments.back());
  for (const ImageSpan& span : spans) {
    const bool shifts_positions = span.grid_width > 0 && span.tokens.first < positions.end();
    if (!shifts_positions && intersect(span.tokens, positions).size == 0) continue;
    images.resize(segments.size());
    images.back().push_back(span);
  }
}

std::vector<ImageRows> list_image_rows(const PackedBatch& batch) {
  std::vector<ImageRows> found;
  for (std::size_t index = 0; index < batch.images.size(); ++index) {
    const Segment& segment = batch.segments[index];
    const Range positions = query_positions(segment);
    for (const ImageSpan& span : batch.images[index]) {
      const Range both = intersect(span.tokens, positions);
      if (both.size == 0) continue;
      found.push_back({&span,
                       {segment.queries.first + both.first - positions.first, both.size},
                       span.first_feature + both.first - span.tokens.first});
    }
  }
  return found;
}

std::vector<Segment> cut_at_bidirectional_images(const PackedBatch& batch) {
  if (batch.images.empty()) return batch.segments;
  std::vector<Segment> pieces;
  for (std::size_t index = 0; index < batch.segments.size(); ++index) {
    const Segment& segment = batch.segments[index];
    const Range positions = query_positions(segment);
    int64_t done = positions.first;
    for (const ImageSpan& span : batch.images_of(index)) {
      const Range image = intersect(span.tokens, positions);
      if (!span.is_bidirectional || image.size == 0) continue;
      if (image.end() < span.tokens.end())
        throw std::logic_error("a pass ends inside an image whose tokens all see each other");
      if (done < image.first)
        pieces.push_back(cut_segment(segment, {done, image.first - done}, false));
      pieces.push_back(cut_segment(segment, image, true));
      done = image.end();
    }
    if (done == positions.first) {
      pieces.push_back(segment);
    } else if (done < positions.end()) {
      pieces.push_back(cut_segment(segment, {done, positions.end() - done}, false));
    }
  }
  return pieces;
}

std::vector<int64_t> list_rope_positions(const PackedBatch& batch) {
  const auto has_grid = [](const ImageSpan& span) { return span.grid_width > 0; };
  if (std::ranges::none_of(batch.images | std::views::join, has_grid)) return {};
  std::vector<int64_t> all;
  for (std::size_t index = 0; index < batch.segments.size(); ++index) {
    const Range positions = query_positions(batch.segments[index]);
    for (int64_t token = positions.first; token < positions.end(); ++token)
      std::ranges::copy(find_rope_position(batch.images_of(index), token), std::back_inserter(all));
  }
  return all;
}

}  // namespace rollmesh::model
