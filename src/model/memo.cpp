#include "model/memo.h"

#include <ATen/ops/index_select.h>

#include <array>
#include <numeric>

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

Memo::Memo(const spec::Model& part, const kernels::Kernels& kernels, int64_t capacity)
    : kernels_(kernels),
      widths_{part.hidden, part.qkv_width(), part.query_width(), part.hidden, part.mlp_in_width()},
      outputs_(kernels.empty({capacity, part.hidden}, at::kFloat)) {
  const int64_t width = std::reduce(widths_.begin(), widths_.end());
  for (int64_t layer = 0; layer < part.layers(); ++layer)
    layers_.push_back(kernels.empty({capacity, width}, at::kFloat));
}

template <class Find>
void Memo::walk(const Packed& packed, const Find& find) {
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

Range Memo::add(const Packed& packed) {
  const int64_t first = size_;
  if (size_ == outputs_.size(0)) return {};
  walk(packed, [&](std::uint64_t key) {
    return size_ < outputs_.size(0) ? rows_.try_emplace(key, size_++).first->second : unknown;
  });
  return {first, size_ - first};
}

void Memo::write(int64_t layer, Range rows, const Layer::Saved& saved) const {
  const std::vector<Tensor> columns =
      layers_[layer].narrow(0, rows.first, rows.size).split_with_sizes(widths_, 1);
  for (std::size_t field = 0; field < fields.size(); ++field)
    columns[field].copy_((saved.*fields[field]).narrow(0, 0, rows.size));
}

void Memo::write_output(Range rows, const Tensor& stream) const {
  outputs_.narrow(0, rows.first, rows.size).copy_(stream.narrow(0, 0, rows.size));
}

std::optional<Memo::Recall> Memo::recall(const Packed& packed) {
  std::vector<int64_t> rows;
  walk(packed, [&](std::uint64_t key) {
    const auto found = rows_.find(key);
    return rows.emplace_back(found == rows_.end() ? unknown : found->second);
  });
  Packed rest;
  std::vector<int64_t> rest_rows;
  for (const auto& [queries, keys] : packed.segments) {
    // Whatever follows a token that is not known is not either.
    const int64_t size = std::ssize(rest.ids);
    for (int64_t token = queries.first; token < queries.end(); ++token) {
      if (rows[token] != unknown) continue;
      rows[token] = 0;
      rest.ids.push_back(packed.ids[token]);
      rest_rows.push_back(token);
    }
    if (std::ssize(rest.ids) > size)
      rest.segments.push_back({{size, std::ssize(rest.ids) - size}, keys});
  }
  if (rest.ids.size() == packed.ids.size()) return std::nullopt;
  return Recall{this, kernels_.upload(rows), std::move(rest), kernels_.upload(rest_rows)};
}

Tensor Memo::gather(const Tensor& table, const Recall& recall) const {
  Tensor rows = kernels_.empty({recall.rows.size(0), table.size(1)}, at::kFloat);
  return at::index_select_out(rows, table, 0, recall.rows);
}

Layer::Saved Memo::read(int64_t layer, const Recall& recall) const {
  const std::vector<Tensor> columns = gather(layers_[layer], recall).split_with_sizes(widths_, 1);
  Layer::Saved saved;
  for (std::size_t field = 0; field < fields.size(); ++field) saved.*fields[field] = columns[field];
  return saved;
}

Tensor Memo::read_output(const Recall& recall) const { return gather(outputs_, recall); }

void Memo::complete(const Layer::Saved& saved, const Layer::Saved& rest, const Recall& recall) {
  for (const auto field : fields)
    (saved.*field).index_copy_(0, recall.rest_rows, (rest.*field).to(at::kFloat));
  saved.queries.index_copy_(0, recall.rest_rows, rest.queries.to(saved.queries.scalar_type()));
}

}  // namespace rollmesh::model
