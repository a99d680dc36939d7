#include "model/weights/state_dict.h"

#include <algorithm>

#include "model/modules/slices.h"

namespace rollmesh::model {

schema::Rect whole_rect(const schema::Shape& shape) {
  if (shape.empty()) return {{0, 1}, {0, 1}};
  return {{0, shape.front()}, {0, c10::multiply_integers(shape.begin() + 1, shape.end())}};
}

std::vector<schema::Rect> split_into_chunks(const schema::Rect& rect, int64_t values) {
  const int64_t count = std::min(rect.rows.size, ceil_div(rect.size(), values));
  std::vector<schema::Rect> chunks;
  for (int64_t index = 0; index < count; ++index) {
    const Range rows = split_evenly(rect.rows.size, count, index);
    chunks.push_back({{rect.rows.first + rows.first, rows.size}, rect.columns});
  }
  return chunks;
}

Tensor view_rect(const Tensor& matrix, const schema::Rect& outer, const schema::Rect& inner) {
  return matrix.narrow(0, inner.rows.first - outer.rows.first, inner.rows.size)
      .narrow(1, inner.columns.first - outer.columns.first, inner.columns.size);
}

HeldSlice HeldSlice::narrow(const schema::Rect& inner) const {
  HeldSlice part = *this;
  part.rect = inner;
  part.offset += ((inner.rows.first - rect.rows.first) * row_stride) +
                 ((inner.columns.first - rect.columns.first) * column_stride);
  return part;
}

Tensor HeldSlice::view(const std::vector<Tensor>& flat_tensors) const {
  const auto [rows, columns] = rect;
  const int64_t last = ((rows.size - 1) * row_stride) + ((columns.size - 1) * column_stride);
  return rows_of(flat_tensors.at(tensor), {offset, last + 1})
      .as_strided({rows.size, columns.size}, {row_stride, column_stride});
}

HeldTensor slices_within(const HeldTensor& tensor, const schema::Rect& rect) {
  HeldTensor found;
  for (const auto& [worker, held] : tensor) {
    HeldSlices part = {held.model, held.state};
    for (const HeldSlice& slice : held.slices) {
      if (const schema::Rect common = schema::intersect(slice.rect, rect); common.size() > 0)
        part.slices.push_back(slice.narrow(common));
    }
    if (!part.slices.empty()) found.emplace(worker, std::move(part));
  }
  return found;
}

LowRankUpdate LowRankUpdate::narrow(Range rows) const {
  return {(transposed ? columns_of(a, rows) : a).contiguous(),
          (transposed ? b : rows_of(b, rows)).contiguous(), scale, transposed};
}

Tensor LowRankUpdate::apply(const Tensor& stored) const {
  Tensor sum = stored.to(at::kFloat, false, /*copy=*/true);
  (transposed ? sum.t() : sum).addmm_(b, a, 1, scale);
  return sum;
}

StateDict overlay(StateDict base, StateDict overrides) {
  schema::TensorShapes shapes = overrides.shapes;
  shapes.insert(base.shapes.begin(), base.shapes.end());
  std::map<std::string, at::ScalarType> dtypes = overrides.saved_dtypes;
  for (const auto& entry : base.saved_dtypes) {
    if (!overrides.shapes.contains(entry.first)) dtypes.insert(entry);
  }
  const auto both = std::make_shared<const std::pair<StateDict, StateDict>>(std::move(base),
                                                                            std::move(overrides));
  const auto pick = [both](const std::string& name) -> const StateDict& {
    return both->second.shapes.contains(name) ? both->second : both->first;
  };
  return {std::move(shapes), [pick](const std::string& name) { return pick(name).read(name); },
          [pick](const std::string& name) { return pick(name).locate(name); }, std::move(dtypes)};
}

StateDict rename_tensors(StateDict tensors, std::map<std::string, std::string> names) {
  StateDict renamed;
  for (const auto& [name, old_name] : names) {
    renamed.shapes[name] = tensors.shapes.at(old_name);
    if (tensors.saved_dtypes.contains(old_name))
      renamed.saved_dtypes[name] = tensors.saved_dtypes.at(old_name);
  }
  const auto old = std::make_shared<const StateDict>(std::move(tensors));
  const auto old_names = std::make_shared<const decltype(names)>(std::move(names));
  renamed.read = [=](const std::string& name) { return old->read(old_names->at(name)); };
  renamed.locate = [=](const std::string& name) { return old->locate(old_names->at(name)); };
  return renamed;
}

StateDict make_state_dict(const schema::ModelSpec& spec,
                          std::function<Tensor(const ParamRegion&)> read) {
  struct Entry {
    ParamRegion region;
    bool is_matrix;
    bool transposed;
  };
  std::map<std::string, Entry> entries;
  const std::vector<schema::ParamSpec> params = schema::list_params(spec);
  for (int64_t index = 0; index < std::ssize(params); ++index) {
    const schema::ParamSpec& param = params[index];
    for (const schema::ParamPart& part : param.parts) {
      entries[param.stored_name(part)] = {
          {index, {part.rows, param.rect().columns}}, param.shape.size() == 2, param.transposed};
    }
  }
  return {schema::list_stored_shapes(spec),
          [entries, read = std::move(read)](const std::string& name) {
            const auto& [region, is_matrix, transposed] = entries.at(name);
            const Tensor values = is_matrix ? read(region) : read(region).squeeze(1);
            return transposed ? values.t() : values;
          }};
}

std::map<std::string, std::vector<HeldSlice>> to_held_slices(
    const std::vector<schema::ParamSpec>& params, const schema::ParamSlices& slices) {
  std::map<std::string, std::vector<HeldSlice>> found;
  for (const schema::ParamSlice& slice : slices) {
    const schema::ParamSpec& param = params.at(slice.param);
    for (const schema::ParamPart& part : param.parts) {
      const schema::Rect common = schema::intersect(slice.rect, {part.rows, slice.rect.columns});
      if (common.size() == 0) continue;
      HeldSlice held = {common, slice.tensor, slice.narrow(common).offset, slice.stride, 1};
      held.rect.rows.first -= part.rows.first;
      if (param.transposed) {
        std::swap(held.rect.rows, held.rect.columns);
        std::swap(held.row_stride, held.column_stride);
      }
      found[param.stored_name(part)].push_back(held);
    }
  }
  return found;
}

}  // namespace rollmesh::model
