#include "schema/model/param_spec.h"

#include <algorithm>
#include <array>
#include <limits>

namespace rollmesh::schema {
namespace {

struct Splitter {
  Rect whole;
  Coordinate tp;

  std::vector<HeldRect> operator()(const SplitInputs& split) const {
    return {{{whole.rows, split.dim.values(tp)}}};
  }

  std::vector<HeldRect> operator()(const SplitOutputs& split) const {
    std::vector<HeldRect> held;
    int64_t first = 0;
    for (const SplitDim& section : split.sections) {
      const Range rows = section.values(tp);
      held.push_back(
          {.rect = {{first + rows.first, rows.size}, whole.columns},
           .replicated_rows = {first, section.is_replicated(tp.size) ? section.size() : 0},
           .is_copy = section.is_copy(tp)});
      first += section.size();
    }
    return held;
  }

  std::vector<HeldRect> operator()(const SplitTokenRows& split) const {
    const Range rows = find_ids(split.ids, split.vocabulary.values(tp));
    if (rows.size == 0) return {};
    return {{{rows, whole.columns}}};
  }

  std::vector<HeldRect> operator()(Replicated /*split*/) const {
    return {{whole, {0, tp.size > 1 ? whole.rows.size : 0}, tp.index > 0}};
  }

  std::vector<HeldRect> operator()(FirstRankOnly /*split*/) const {
    if (tp.index > 0) return {};
    return {{whole}};
  }
};

}  // namespace

std::string ParamSpec::stored_name(const ParamPart& part) const {
  // The suffixes are in the order of `ParamKind`.
  constexpr std::array suffixes = {".weight",
                                   ".bias",
                                   ".lora_A.weight",
                                   ".lora_B.weight",
                                   ".token_adapter.trainable_tokens_delta",
                                   ""};
  return (in_adapter ? adapter_prefix : "") + part.module +
         suffixes.at(static_cast<std::size_t>(kind));
}

Shape ParamSpec::stored_shape(const ParamPart& part) const {
  Shape stored = shape;
  stored.front() = part.rows.size;
  if (transposed) std::ranges::reverse(stored);
  return stored;
}

std::vector<HeldRect> split_param(const ParamSpec& param, Coordinate tp) {
  return std::visit(Splitter{param.rect(), tp}, param.tp_split);
}

int64_t max_tp(const ParamSpec& param) {
  if (const auto* split = std::get_if<SplitInputs>(&param.tp_split)) return split->dim.max_tp();
  int64_t most = std::numeric_limits<int64_t>::max();
  if (const auto* split = std::get_if<SplitOutputs>(&param.tp_split)) {
    for (const SplitDim& section : split->sections) most = std::min(most, section.max_tp());
  }
  return most;
}

}  // namespace rollmesh::schema
