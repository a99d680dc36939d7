#include "model/activation_cache.h"

#include <ATen/ops/index_select.h>

#include <array>

#include "kernels/copy.h"

namespace rollmesh::model {
namespace {

constexpr int64_t unknown = -1;
constexpr int64_t start = -2;  // comes before a sequence's first token

constexpr std::array fields = {&Layer::Saved::input, &Layer::Saved::projected,
                               &Layer::Saved::attended, &Layer::Saved::middle,
                               &Layer::Saved::mlp_in};

std::uint64_t key_of(int64_t before, int64_t id) {
  return (static_cast<std::uint64_t>(before) << 32U) | static_cast<std::uint64_t>(id);
}

}  // namespace

ActivationCache::ActivationCache(const schema::ModelSpec& part, bool has_head,
                                 const kernels::Kernels& kernels, int64_t capacity)
    : kernels_(kernels), has_logits_(capacity) {
  const auto table = [&](int64_t width) { return kernels.empty({capacity, width}, at::kFloat); };
  for (int64_t layer = 0; layer < part.layers(); ++layer) {
    layers_.push_back({.input = table(part.hidden),
                       .projected = table(part.qkv_width()),
                       .attended = table(part.query_width()),
                       .middle = table(part.hidden),
                       .mlp_in = table(part.mlp_in_width())});
  }
  outputs_ = table(part.hidden);
  if (has_head) logits_ = table(part.vocabulary);
}

template <class Find>
void ActivationCache::walk(const PackedBatch& packed, const Find& find) {
  for (const kernels::Segment& segment : packed.segments) {
    const bool continues = segment.first_position() > 0;
    const std::vector<int64_t> slots =
        segment.last_slots(segment.queries.size + (continues ? 1 : 0));
    by_slot_.resize(std::max(std::ssize(by_slot_), 1 + std::ranges::max(slots)), unknown);
    auto slot = slots.begin();
    int64_t row = continues ? by_slot_[*slot++] : start;
    for (int64_t token = segment.queries.first; token < segment.queries.end(); ++token) {
      row = by_slot_[*slot++] = find(key_of(row, packed.ids[token]));
    }
  }
}

void ActivationCache::add(const PackedBatch& packed) {
  newest_ = {newest_.end(), 0};
  if (newest_.first == outputs_.size(0)) return;
  walk(packed, [&](std::uint64_t key) {
    if (newest_.end() == outputs_.size(0)) return unknown;
    return rows_.try_emplace(key, newest_.first + newest_.size++).first->second;
  });
}

void ActivationCache::fill(const Tensor& table, const Tensor& values) const {
  kernels::copy_non_temporal(table.narrow(0, newest_.first, newest_.size),
                             values.narrow(0, 0, newest_.size));
}

void ActivationCache::write(int64_t layer, const Layer::Saved& saved) const {
  for (const auto field : fields) fill(layers_[layer].*field, saved.*field);
}

void ActivationCache::write_output(const Tensor& stream) const { fill(outputs_, stream); }

void ActivationCache::write_logits(std::span<const int64_t> tokens, const Tensor& logits) {
  // Neighbours go in one copy.
  for (int64_t first = 0, end = 0; first < std::ssize(tokens); first = end) {
    for (end = first + 1; end < std::ssize(tokens) && tokens[end] == tokens[end - 1] + 1;) ++end;
    const Range rows = intersect({newest_.first + tokens[first], end - first}, newest_);
    if (rows.size == 0) continue;
    kernels::copy_non_temporal(logits_.narrow(0, rows.first, rows.size),
                               logits.narrow(0, first, rows.size));
    std::fill_n(has_logits_.begin() + rows.first, rows.size, true);
  }
}

std::unique_ptr<const ActivationCache::Lookup> ActivationCache::look_up(
    const PackedBatch& packed, std::span<const Range> recomputed) {
  std::vector<int64_t> rows;
  walk(packed, [&](std::uint64_t key) {
    const auto entry = rows_.find(key);
    return rows.emplace_back(entry == rows_.end() ? unknown : entry->second);
  });
  for (const Range tokens : recomputed)
    std::fill_n(rows.begin() + tokens.first, tokens.size, unknown);
  std::vector<int64_t> found = rows;
  PackedBatch rest;
  std::vector<int64_t> rest_rows;
  for (const auto& [queries, keys] : packed.segments) {
    // Each run of tokens that are not known becomes a segment, whose keys end where it does.
    for (int64_t token = queries.first; token < queries.end(); ++token) {
      const int64_t first = std::ssize(rest.ids);
      for (; token < queries.end() && rows[token] == unknown; ++token) {
        rows[token] = 0;
        rest.ids.push_back(packed.ids[token]);
        rest_rows.push_back(token);
      }
      if (std::ssize(rest.ids) == first) continue;
      rest.segments.push_back({{first, std::ssize(rest.ids) - first}, keys});
      rest.segments.back().keys.back().size -= queries.end() - token;
    }
  }
  if (rest.ids.size() == packed.ids.size()) return nullptr;
  return std::make_unique<Lookup>(Lookup{this, std::move(found), kernels_.upload(rows),
                                         std::move(rest), kernels_.upload(rest_rows)});
}

Tensor ActivationCache::gather(const Tensor& table, const Tensor& rows) const {
  Tensor values = kernels_.empty({rows.size(0), table.size(1)}, at::kFloat);
  return at::index_select_out(values, table, 0, rows);
}

Layer::Saved ActivationCache::read(int64_t layer, const Lookup& recall) const {
  Layer::Saved saved;
  for (const auto field : fields) saved.*field = gather(layers_[layer].*field, recall.rows);
  return saved;
}

Tensor ActivationCache::read_projected(int64_t layer, const Lookup& recall) const {
  return gather(layers_[layer].projected, recall.rows);
}

Tensor ActivationCache::read_output(const Lookup& recall) const {
  return gather(outputs_, recall.rows);
}

Tensor ActivationCache::read_logits(std::span<const int64_t> tokens, const Lookup& recall) const {
  std::vector<int64_t> rows;
  for (const int64_t token : tokens) {
    const int64_t row = rows.emplace_back(recall.found[token]);
    if (row == unknown || !has_logits_[row]) return {};
  }
  return gather(logits_, kernels_.upload(rows));
}

void ActivationCache::complete(const Layer::Saved& saved, const Layer::Saved& rest,
                               const Lookup& recall) {
  for (const auto field : fields)
    (saved.*field).index_copy_(0, recall.rest_rows, (rest.*field).to(at::kFloat));
  saved.queries.index_copy_(0, recall.rest_rows, rest.queries.to(saved.queries.scalar_type()));
}

}  // namespace rollmesh::model
