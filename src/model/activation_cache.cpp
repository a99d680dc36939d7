#include "model/activation_cache.h"

#include <ranges>

#include "model/modules/copies.h"
#include "model/modules/slices.h"

namespace rollmesh::model {
namespace {

constexpr int64_t missing_row = -1;
constexpr int64_t start_row = -2;  // stands for the token before a sequence's first

std::uint64_t token_key(int64_t previous_row, int64_t id) {
  return (static_cast<std::uint64_t>(previous_row) << 32U) | static_cast<std::uint64_t>(id);
}

}  // namespace

ActivationCache::ActivationCache(const schema::ModelSpec& spec, const schema::Shard& shard,
                                 const kernels::Kernels& kernels, bool bfloat16, int64_t capacity)
    : kernels_(kernels), has_logits_(capacity) {
  const auto table = [&](int64_t width, bool is_float32 = true) {
    const bool is_rounded = bfloat16 && kernels.rounds_activations() && !is_float32;
    return kernels.empty({capacity, width}, is_rounded ? at::kBFloat16 : at::kFloat);
  };
  for (const schema::BlockSpec* block : schema::list_blocks(spec, shard)) {
    std::vector<Tensor>& tables = tables_.emplace_back();
    for (const schema::ActivationSpec& activation : block->footprint(shard.tp).activations)
      tables.push_back(activation.is_cached ? table(activation.width, activation.is_float32)
                                            : Tensor());
  }
  outputs_ = table(spec.hidden());
  if (shard.has_head) logits_ = table(spec.vocabulary_dim().values(shard.tp).size);
}

std::vector<int64_t> ActivationCache::list_key_ids(const PackedBatch& batch) {
  constexpr int64_t first_image_id = 1U << 31U;
  std::vector<int64_t> ids = batch.ids;
  for (const auto& [span, rows, first_feature] : list_image_rows(batch)) {
    const int64_t next_id = first_image_id + std::ssize(image_ids_);
    std::fill_n(ids.begin() + rows.first, rows.size,
                image_ids_.try_emplace(span->key, next_id).first->second);
  }
  return ids;
}

template <class Find>
void ActivationCache::walk(const PackedBatch& batch, const Find& find) {
  const std::vector<int64_t> ids = list_key_ids(batch);
  for (const kernels::Segment& segment : batch.segments) {
    const bool continues = segment.first_position() > 0;
    const std::vector<int64_t> slots =
        segment.last_slots(segment.queries.size + (continues ? 1 : 0));
    row_by_slot_.resize(std::max(std::ssize(row_by_slot_), 1 + std::ranges::max(slots)),
                        missing_row);
    auto slot = slots.begin();
    int64_t row = continues ? row_by_slot_[*slot++] : start_row;
    for (int64_t token = segment.queries.first; token < segment.queries.end(); ++token) {
      row = row_by_slot_[*slot++] = find(token_key(row, ids[token]));
    }
  }
}

Range ActivationCache::reserve(int64_t tokens) {
  newest_ = {newest_.end(), std::min(tokens, outputs_.size(0) - newest_.end())};
  return newest_;
}

void ActivationCache::add_keys(const PackedBatch& batch, Range rows) {
  if (rows.size == 0) return;
  int64_t next = rows.first;
  walk(batch, [&](std::uint64_t key) {
    return next == rows.end() ? missing_row : rows_.try_emplace(key, next++).first->second;
  });
}

void ActivationCache::fill(std::span<const Tensor> tables, std::span<const Tensor> values) const {
  std::vector<kernels::Copy> copies;
  for (std::size_t index = 0; index < tables.size(); ++index) {
    if (tables[index].defined())
      copies.push_back(
          {rows_of(tables[index], newest_), rows_of(values[index], {0, newest_.size})});
  }
  kernels_.copy_all(copies);
}

void ActivationCache::write(int64_t block, const BlockActivations& activations) const {
  fill(tables_[block], activations.tensors);
}

void ActivationCache::write_output(const Tensor& residual) const {
  fill({&outputs_, 1}, {&residual, 1});
}

void ActivationCache::write_pass(std::span<const Tensor> tensors) const {
  std::vector<Tensor> tables;
  std::ranges::copy(tables_ | std::views::join, std::back_inserter(tables));
  tables.push_back(outputs_);
  fill(tables, tensors);
}

void ActivationCache::write_logits(std::span<const int64_t> tokens, const Tensor& logits) {
  // Each run of consecutive tokens is one copy.
  std::vector<kernels::Copy> copies;
  for (int64_t first = 0, end = 0; first < std::ssize(tokens); first = end) {
    for (end = first + 1; end < std::ssize(tokens) && tokens[end] == tokens[end - 1] + 1;) ++end;
    const Range rows = intersect({newest_.first + tokens[first], end - first}, newest_);
    if (rows.size == 0) continue;
    copies.push_back({rows_of(logits_, rows), rows_of(logits, {first, rows.size})});
    std::fill_n(has_logits_.begin() + rows.first, rows.size, true);
  }
  kernels_.copy_all(copies);
}

std::unique_ptr<const ActivationCache::Lookup> ActivationCache::look_up(
    const PackedBatch& batch, std::span<const Range> recomputed) {
  std::vector<int64_t> rows;
  walk(batch, [&](std::uint64_t key) {
    const auto entry = rows_.find(key);
    return rows.emplace_back(entry == rows_.end() ? missing_row : entry->second);
  });
  for (const Range tokens : recomputed)
    std::fill_n(rows.begin() + tokens.first, tokens.size, missing_row);
  // A bidirectional image's tokens attend to later ones, so a pass must not end inside it.
  for (const ImageRows& image : list_image_rows(batch)) {
    const auto own = std::span(rows).subspan(image.rows.first, image.rows.size);
    if (image.span->is_bidirectional)
      std::fill(std::ranges::find(own, missing_row), own.end(), missing_row);
  }
  std::vector<int64_t> found = rows;
  PackedBatch missing;
  std::vector<int64_t> missing_rows;
  for (std::size_t index = 0; index < batch.segments.size(); ++index) {
    const kernels::Segment& segment = batch.segments[index];
    const Range queries = segment.queries;
    // Each run of missing tokens becomes a segment, whose keys end where the run does.
    for (int64_t token = queries.first; token < queries.end(); ++token) {
      const int64_t first = std::ssize(missing.ids);
      for (; token < queries.end() && rows[token] == missing_row; ++token) {
        rows[token] = 0;
        missing.ids.push_back(batch.ids[token]);
        missing_rows.push_back(token);
      }
      if (std::ssize(missing.ids) == first) continue;
      missing.segments.push_back({{first, std::ssize(missing.ids) - first}, segment.keys});
      missing.segments.back().keys.back().size -= queries.end() - token;
      missing.add_images(batch.images_of(index));
    }
  }
  if (missing.ids.size() == batch.ids.size()) return nullptr;
  return std::make_unique<Lookup>(Lookup{this, std::move(found), kernels_.upload(rows),
                                         std::move(missing), kernels_.upload(missing_rows)});
}

std::vector<Tensor> ActivationCache::read(int64_t block, const Lookup& lookup) const {
  std::vector<Tensor> tensors;
  for (const Tensor& table : tables_[block])
    tensors.push_back(table.defined() ? select_rows(kernels_, table, lookup.rows) : table);
  return tensors;
}

Tensor ActivationCache::read_output(const Lookup& lookup) const {
  return select_rows(kernels_, outputs_, lookup.rows);
}

Tensor ActivationCache::read_logits(std::span<const int64_t> tokens, const Lookup& lookup) const {
  std::vector<int64_t> rows;
  for (const int64_t token : tokens) {
    const int64_t row = rows.emplace_back(lookup.found[token]);
    if (row == missing_row || !has_logits_[row]) return {};
  }
  return select_rows(kernels_, logits_, kernels_.upload(rows));
}

}  // namespace rollmesh::model
