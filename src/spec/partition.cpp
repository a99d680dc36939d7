#include "spec/partition.h"

#include <algorithm>

namespace rollmesh::spec {
namespace {

// Every weight and slice starts on a whole cache line, in bfloat16 too.
constexpr int64_t alignment = 64;

int64_t row_size(const Weight& weight) { return weight.shape.size() == 2 ? weight.shape[1] : 1; }

}  // namespace

Partition::Partition(const Model& model, int64_t replicas)
    : replicas_(replicas), weights_(list_weights(model)) {
  for (int64_t layer = 0; layer < model.layers(); ++layer) blocks_.push_back({.layer = layer});
  const int64_t other_matrices = std::ssize(blocks_);
  const int64_t vectors = other_matrices + 1;
  blocks_.insert(blocks_.end(), {{}, {.holds_matrices = false}});

  for (const Weight& weight : weights_) {
    const int64_t matrices = weight.layer == no_layer ? other_matrices : weight.layer;
    const int64_t block = weight.shape.size() == 2 ? matrices : vectors;
    const Range values = {blocks_[block].size, weight.shape[0] * row_size(weight)};
    places_.push_back({block, values});
    blocks_[block].size = round_up(values.end(), alignment);
  }
  const int64_t unit = replicas * alignment;
  for (int64_t block = 0; block < std::ssize(blocks_); ++block) {
    int64_t& size = blocks_[block].size;
    size = round_up(size, unit);
    const int64_t count = replicas == 1 ? 1 : divide_up(size, bucket_values);
    for (int64_t index = 0; index < count; ++index) {
      buckets_.push_back({block, share(size, count, index, unit)});
    }
  }
}

Place Partition::place(int64_t weight, const Part& part) const {
  const auto [block, whole] = places_[weight];
  const int64_t row = row_size(weights_[weight]);
  return {block, {whole.first + (part.rows.first * row), part.rows.size * row}};
}

Range Partition::slice(const Place& bucket, int64_t replica) const {
  const int64_t size = bucket.values.size / replicas_;
  return {bucket.values.first + (replica * size), size};
}

std::vector<Partition::Piece> Partition::pieces(const Place& place, int64_t replica) const {
  std::vector<Piece> found;
  for (int64_t bucket = 0; bucket < std::ssize(buckets_); ++bucket) {
    if (buckets_[bucket].block != place.block) continue;
    const Range owned = slice(buckets_[bucket], replica);
    const int64_t first = std::max(owned.first, place.values.first);
    const int64_t size = std::min(owned.end(), place.values.end()) - first;
    if (size > 0) {
      found.push_back({bucket, {first - place.values.first, size}, {first - owned.first, size}});
    }
  }
  return found;
}

}  // namespace rollmesh::spec
