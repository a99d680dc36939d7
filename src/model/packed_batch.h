#pragma once

#include <span>
#include <vector>

#include "kernels/options.h"
#include "schema/rollout.h"

namespace rollmesh::model {

// Pieces of sequences, laid end to end with no padding.
struct PackedBatch {
  std::vector<int64_t> ids;
  std::vector<kernels::Segment> segments;
  // For each segment, the images that affect its tokens. The last segments may have no entry.
  std::vector<std::vector<schema::ImageSpan>> images = {};

  // Records the images of the newest segment's sequence.
  void add_images(std::span<const schema::ImageSpan> spans);
  [[nodiscard]] std::span<const schema::ImageSpan> images_of(std::size_t segment) const {
    if (segment >= images.size()) return {};
    return images[segment];
  }
};

// The tokens of one image that a batch has.
struct ImageRows {
  const schema::ImageSpan* span;
  Range rows;
  int64_t first_feature;  // the row of the image's features for the first of `rows`
};

// The result points into the batch.
std::vector<ImageRows> list_image_rows(const PackedBatch& batch);

// Returns the batch's segments, cut so that each bidirectional image is a segment of its own. A
// segment may begin inside such an image, but must not end inside one.
std::vector<kernels::Segment> cut_at_bidirectional_images(const PackedBatch& batch);

// Returns each token's position on the three axes of multimodal RoPE (time, height and width). It
// returns nothing if the batch has no image with a grid, so that every position is the token's
// index.
std::vector<int64_t> list_rope_positions(const PackedBatch& batch);

}  // namespace rollmesh::model
