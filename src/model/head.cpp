#include "model/head.h"

#include <algorithm>
#include <limits>

#include "spec/plan.h"

namespace rollmesh::model {
namespace {

constexpr float impossible = -std::numeric_limits<float>::infinity();

// Chunks are of even size, since a short last one would read the whole matrix for a few rows.
template <class Item, class Body>
void for_each_chunk(std::span<const Item> items, const Body& body) {
  const int64_t chunks = divide_up(std::ssize(items), spec::head_chunk_tokens);
  for (int64_t index = 0; index < chunks; ++index) {
    const Range chunk = share(std::ssize(items), chunks, index);
    body(items.subspan(chunk.first, chunk.size), chunk.first);
  }
}

template <class Item, class Field>
Tensor upload_field(const kernels::Kernels& kernels, std::span<const Item> items,
                    Field Item::* field) {
  std::vector<Field> values;
  for (const Item& item : items) values.push_back(item.*field);
  return kernels.upload(values);
}

template <class T>
void append(std::vector<T>& values, const Tensor& more) {
  std::ranges::copy(kernels::download<T>(more), std::back_inserter(values));
}

std::span<bool> flags_of(const Tensor& mask, int64_t row) {
  return {mask.data_ptr<bool>() + (row * mask.size(1)), static_cast<std::size_t>(mask.size(1))};
}

void restrict_to_kept(const Tensor& logits, std::span<const Target> targets) {
  if (std::ranges::none_of(targets, [](const Target& target) { return target.kept != nullptr; }))
    return;
  const Tensor kept = at::zeros(logits.sizes(), at::kBool);
  for (int64_t row = 0; row < std::ssize(targets); ++row) {
    if (targets[row].kept != nullptr) {
      targets[row].kept->mark(flags_of(kept, row));
    } else {
      std::ranges::fill(flags_of(kept, row), true);
    }
  }
  logits.masked_fill_(kept.to(logits.device()).logical_not_(), impossible);
}

}  // namespace

struct Head::Scored {
  Tensor rows;
  Tensor ids;
  Tensor hidden;
  Tensor normed;
  Tensor logits;
  std::vector<float> log_probs;
};

Head::Head(const Decoder& decoder, const Distribution& distribution)
    : kernels_(decoder.kernels()),
      norm_(norm_of(decoder.model())),
      final_norm_(decoder.weights().at(spec::Role::final_norm)),
      projection_(
          decoder.weights().at(decoder.model().tied ? spec::Role::embedding : spec::Role::head)),
      temperature_(distribution.temperature > 0 ? distribution.temperature : 1),
      truncation_(distribution.temperature > 0 ? distribution.truncation
                                               : kernels::Truncation{.top_k = 1}),
      banned_(kernels_.upload(distribution.banned)) {}

Tensor Head::project(const Tensor& normed) const {
  return kernels_.linear(normed, projection_, {}).index_fill_(1, banned_, impossible);
}

Tensor Head::logits(const Tensor& hidden) const {
  return project(kernels_.norm(hidden, final_norm_, norm_));
}

Drawn Head::draw(const Tensor& hidden, std::span<const Draw> draws, bool keep_sets) const {
  Drawn drawn;
  for_each_chunk(draws, [&](std::span<const Draw> chunk, int64_t) {
    const Tensor scores = logits(hidden.index_select(0, upload_field(kernels_, chunk, &Draw::row)));
    if (truncation_.is_on()) kernels_.truncate(scores, temperature_, truncation_);
    const Tensor ids =
        kernels_.draw(scores, temperature_, upload_field(kernels_, chunk, &Draw::uniform));
    append(drawn.log_probs, kernels_.log_probs(scores, temperature_, ids));
    append(drawn.ids, ids);
    if (!keep_sets || !truncation_.is_on()) return;
    const Tensor kept = scores.gt(impossible).cpu();
    for (int64_t row = 0; row < kept.size(0); ++row) drawn.kept.emplace_back(flags_of(kept, row));
  });
  return drawn;
}

Head::Scored Head::score_chunk(const Tensor& hidden, std::span<const Target> targets) const {
  Scored scored;
  scored.rows = upload_field(kernels_, targets, &Target::row);
  scored.ids = upload_field(kernels_, targets, &Target::id);
  scored.hidden = hidden.index_select(0, scored.rows);
  scored.normed = kernels_.norm(scored.hidden, final_norm_, norm_);
  scored.logits = project(scored.normed);
  restrict_to_kept(scored.logits, targets);
  append(scored.log_probs, kernels_.log_probs(scored.logits, temperature_, scored.ids));
  return scored;
}

std::vector<float> Head::score(const Tensor& hidden, std::span<const Target> targets) const {
  std::vector<float> log_probs;
  for_each_chunk(targets, [&](std::span<const Target> chunk, int64_t) {
    std::ranges::copy(score_chunk(hidden, chunk).log_probs, std::back_inserter(log_probs));
  });
  return log_probs;
}

Tensor Head::backward(const Tensor& hidden, std::span<const Target> targets,
                      const Slope& slope) const {
  const Tensor hidden_grad = kernels_.empty(hidden.sizes(), at::kFloat).zero_();
  for_each_chunk(targets, [&](std::span<const Target> chunk, int64_t first) {
    const Scored scored = score_chunk(hidden, chunk);
    std::vector<float> slopes;
    for (const float log_prob : scored.log_probs)
      slopes.push_back(slope(first + std::ssize(slopes), log_prob));
    Tensor grad = kernels_.log_probs_backward(kernels_.upload(slopes), scored.logits, temperature_,
                                              scored.ids);
    grad = kernels_.linear_backward(grad, scored.normed, projection_);
    hidden_grad.index_add_(0, scored.rows,
                           kernels_.norm_backward(grad, scored.hidden, final_norm_, norm_, {}));
  });
  return hidden_grad;
}

Tensor sequence_logits(const Decoder& decoder, const std::vector<int64_t>& ids) {
  const Range all = {0, std::ssize(ids)};
  return Head(decoder, {}).logits(decoder.forward({ids, {{all, {all}}}}));
}

}  // namespace rollmesh::model
