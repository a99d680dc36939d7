#include "model/lm_head.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "kernels/entropy.h"
#include "schema/parallel/placement.h"

namespace rollmesh::model {
namespace {

constexpr float impossible = -std::numeric_limits<float>::infinity();

// Chunks are of even size, since a short last one would read the whole matrix for a few rows.
template <class Item, class Body>
void for_each_chunk(std::span<const Item> items, const Body& body) {
  const int64_t chunks = ceil_div(std::ssize(items), schema::head_chunk_tokens);
  for (int64_t index = 0; index < chunks; ++index) {
    const Range chunk = split_evenly(std::ssize(items), chunks, index);
    body(items.subspan(chunk.first, chunk.size), chunk.first);
  }
}

template <class Item, class Field>
std::vector<Field> list_field(std::span<const Item> items, Field Item::* field) {
  std::vector<Field> values;
  for (const Item& item : items) values.push_back(item.*field);
  return values;
}

std::span<bool> flags_of(const Tensor& mask, int64_t row) {
  return {mask.data_ptr<bool>() + (row * mask.size(1)), static_cast<std::size_t>(mask.size(1))};
}

void restrict_to_kept(const Tensor& logits, std::span<const ScoredToken> targets) {
  if (std::ranges::none_of(
          targets, [](const ScoredToken& target) { return target.sampling_mask != nullptr; }))
    return;
  const Tensor kept = at::zeros(logits.sizes(), at::kBool);
  for (int64_t row = 0; row < std::ssize(targets); ++row) {
    if (targets[row].sampling_mask != nullptr) {
      targets[row].sampling_mask->mark(flags_of(kept, row));
    } else {
      std::ranges::fill(flags_of(kept, row), true);
    }
  }
  logits.masked_fill_(kept.to(logits.device()).logical_not_(), impossible);
}

// Puts the workers' shares of a list end to end.
template <class T>
void append_shares(std::vector<T>& values, const std::vector<Json>& shares, std::size_t field) {
  for (const Json& share : shares) {
    for (const Json& value : share.at(field)) values.push_back(value);
  }
}

float temperature_of(const Distribution& distribution) {
  return distribution.temperature > 0 ? distribution.temperature : 1;
}

kernels::Truncation truncation_of(const Distribution& distribution) {
  return distribution.temperature > 0 ? distribution.truncation : kernels::Truncation{.top_k = 1};
}

bool are_alike(const SampleRequest& one, const SampleRequest& other) {
  if (one.alternatives != other.alternatives) return false;
  if (one.distribution == nullptr || other.distribution == nullptr)
    return one.distribution == other.distribution;
  return one.distribution->temperature == other.distribution->temperature &&
         one.distribution->truncation == other.distribution->truncation;
}

void add_biases(const kernels::Kernels& kernels, const Tensor& scores,
                std::span<const SampleRequest> draws) {
  std::vector<int64_t> cells;
  std::vector<float> values;
  for (int64_t row = 0; row < std::ssize(draws); ++row) {
    for (const auto& [id, value] : draws[row].bias) {
      cells.push_back((row * scores.size(1)) + id);
      values.push_back(value);
    }
  }
  if (!cells.empty()) scores.view(-1).index_add_(0, kernels.upload(cells), kernels.upload(values));
}

TokenValues find_likeliest(const kernels::Kernels& kernels, const Tensor& row, float temperature,
                           int64_t count) {
  if (count == 0) return {};
  const auto [top, where] = row.topk(std::min(count, row.size(1)));
  const std::vector<float> logits = kernels::download<float>(top);
  const std::vector<int64_t> ids = kernels::download<int64_t>(where);
  const auto best = kernels.log_probs(row, temperature, where.select(1, 0)).item<float>();
  TokenValues marks;
  for (std::size_t at = 0; at < ids.size() && logits[at] > impossible; ++at) {
    marks.emplace_back(ids[at], best + ((logits[at] - logits[0]) / temperature));
  }
  return marks;
}

Tensor join(const kernels::Kernels& kernels, const std::vector<Tensor>& parts, int64_t axis) {
  std::vector<int64_t> shape = parts.front().sizes().vec();
  shape[axis] = 0;
  for (const Tensor& part : parts) shape[axis] += part.size(axis);
  Tensor whole = kernels.empty(shape, parts.front().scalar_type());
  return at::cat_out(whole, parts, axis);
}

}  // namespace

// The first three have all of a chunk's rows, and the others this worker's share.
struct LmHead::Scored {
  Tensor rows;
  Tensor hidden;
  Tensor normed;
  Tensor ids;
  Tensor logits;
  std::vector<float> log_probs;
};

LmHead::LmHead(const Decoder& decoder, const Distribution& distribution)
    : kernels_(decoder.kernels()),
      tp_(decoder.parallel().tp),
      norm_(norm_of(decoder.spec())),
      final_norm_(decoder.base().at(schema::Role::final_norm)),
      projection_(
          decoder.base().at(decoder.spec().tied ? schema::Role::embedding : schema::Role::head)),
      tokens_(decoder.head_tokens()),
      temperature_(temperature_of(distribution)),
      truncation_(truncation_of(distribution)),
      banned_(kernels_.upload(distribution.banned)) {
  for (int64_t index = 0; index < tp_.size(); ++index) {
    widths_.push_back(
        schema::find_shard(decoder.spec(), {.tp = tp_.size()}, 0, index).vocabulary.size);
  }
}

Tensor LmHead::swap_parts(Tensor logits) const {
  if (tp_.size() > 1) {
    std::vector<Tensor> parts;
    std::vector<schema::Shape> shapes;
    for (int64_t index = 0; index < tp_.size(); ++index) {
      const Range rows = split_evenly(logits.size(0), tp_.size(), index);
      parts.push_back(logits.narrow(0, rows.first, rows.size));
      shapes.push_back({own_rows(logits.size(0)).size, widths_[index]});
    }
    logits = join(kernels_, tp_.all_to_all(std::move(parts), shapes), 1);
  }
  return logits.index_fill_(1, banned_, impossible);
}

Tensor LmHead::project_backward(const Tensor& grad, const Tensor& normed) const {
  if (tp_.size() == 1) return tokens_.project_backward(grad, normed, projection_);
  std::vector<schema::Shape> shapes;
  for (int64_t index = 0; index < tp_.size(); ++index) {
    shapes.push_back({split_evenly(normed.size(0), tp_.size(), index).size, widths_[tp_.rank()]});
  }
  return tokens_.project_backward(
      join(kernels_, tp_.all_to_all(grad.split_with_sizes(widths_, 1), shapes), 0), normed,
      projection_);
}

Tensor LmHead::project(const Tensor& normed) const {
  Tensor logits = kernels_.linear(normed, projection_, {});
  tokens_.project(normed, logits);
  return logits;
}

Tensor LmHead::logits(const Tensor& hidden, std::span<const SampleRequest> draws) const {
  const Tensor normed = kernels_.norm(hidden, final_norm_, norm_);
  Tensor logits = project(normed);
  for (int64_t first = 0, end = 0; first < std::ssize(draws); first = end) {
    const Decoder* adapter = draws[first].adapter;
    while (end < std::ssize(draws) && draws[end].adapter == adapter) ++end;
    if (adapter != nullptr)
      adapter->head_tokens().project(normed.slice(0, first, end), logits.slice(0, first, end));
  }
  return logits;
}

void LmHead::draw_alike(const Tensor& scores, std::span<const SampleRequest> draws,
                        SamplerOutput& drawn) const {
  const Distribution* own = draws.front().distribution;
  const std::optional<int64_t> alternatives = draws.front().alternatives;
  const float temperature = own != nullptr ? temperature_of(*own) : temperature_;
  const kernels::Truncation truncation = own != nullptr ? truncation_of(*own) : truncation_;
  const bool is_greedy = own != nullptr && own->temperature == 0;
  const Tensor reported = is_greedy && alternatives ? scores.clone() : scores;
  if (truncation.is_on()) kernels_.truncate(scores, temperature, truncation);
  const Tensor ids = kernels_.sample(scores, temperature,
                                     kernels_.upload(list_field(draws, &SampleRequest::uniform)));
  const Tensor log_probs = kernels_.log_probs(reported, temperature, ids);
  std::ranges::copy(kernels::download<int64_t>(ids), std::back_inserter(drawn.ids));
  std::ranges::copy(kernels::download<float>(log_probs), std::back_inserter(drawn.log_probs));
  for (int64_t row = 0; row < scores.size(0); ++row) {
    drawn.alternatives.push_back(find_likeliest(kernels_, reported.narrow(0, row, 1), temperature,
                                                alternatives.value_or(0)));
  }
}

SamplerOutput LmHead::draw_rows(const Tensor& whole_rows, std::span<const SampleRequest> draws,
                                bool keep_sets) const {
  if (draws.empty()) return {};
  // ATen's kernels give logits in the weights' type, and bfloat16 would round a bias away.
  const Tensor scores = whole_rows.to(at::kFloat);
  add_biases(kernels_, scores, draws);
  SamplerOutput drawn;
  for (auto first = draws.begin(); first != draws.end();) {
    const auto end =
        std::find_if_not(first, draws.end(), std::bind_front(are_alike, std::cref(*first)));
    draw_alike(scores.narrow(0, first - draws.begin(), end - first), {first, end}, drawn);
    first = end;
  }
  if (!keep_sets || !truncation_.is_on()) return drawn;
  const Tensor kept = scores.gt(impossible).cpu();
  for (int64_t row = 0; row < kept.size(0); ++row)
    drawn.sampling_masks.emplace_back(flags_of(kept, row));
  return drawn;
}

SamplerOutput LmHead::sample(const Tensor& hidden, std::span<const SampleRequest> draws,
                             bool keep_sets, ActivationCache* memo) const {
  SamplerOutput drawn;
  for_each_chunk(draws, [&](std::span<const SampleRequest> chunk, int64_t) {
    const Range rows = own_rows(std::ssize(chunk));
    const std::vector<int64_t> tokens = list_field(chunk, &SampleRequest::row);
    Tensor part = logits(hidden.index_select(0, kernels_.upload(tokens)), chunk);
    if (memo != nullptr) memo->write_logits(tokens, part);
    const auto [ids, log_probs, kept, alternatives] =
        draw_rows(swap_parts(std::move(part)), chunk.subspan(rows.first, rows.size), keep_sets);
    const std::vector<Json> shares =
        tp_.all_gather_json(Json::array({ids, log_probs, kept, alternatives}));
    append_shares(drawn.ids, shares, 0);
    append_shares(drawn.log_probs, shares, 1);
    append_shares(drawn.sampling_masks, shares, 2);
    append_shares(drawn.alternatives, shares, 3);
  });
  return drawn;
}

LmHead::Scored LmHead::score_chunk(const Tensor& hidden, std::span<const ScoredToken> targets,
                                   const ActivationCache::Lookup* recall) const {
  Scored scored;
  const std::vector<int64_t> tokens = list_field(targets, &ScoredToken::row);
  scored.rows = kernels_.upload(tokens);
  scored.hidden = hidden.index_select(0, scored.rows);
  scored.normed = kernels_.norm(scored.hidden, final_norm_, norm_);
  Tensor part = recall != nullptr ? recall->memo->read_logits(tokens, *recall) : Tensor();
  if (!part.defined()) part = project(scored.normed);
  scored.logits = swap_parts(std::move(part));
  const Range rows = own_rows(std::ssize(targets));
  if (rows.size == 0) return scored;
  const std::span<const ScoredToken> own = targets.subspan(rows.first, rows.size);
  scored.ids = kernels_.upload(list_field(own, &ScoredToken::id));
  restrict_to_kept(scored.logits, own);
  scored.log_probs =
      kernels::download<float>(kernels_.log_probs(scored.logits, temperature_, scored.ids));
  return scored;
}

std::vector<float> LmHead::score(const Tensor& hidden, std::span<const ScoredToken> targets,
                                 const ActivationCache::Lookup* recall) const {
  std::vector<float> log_probs;
  for_each_chunk(targets, [&](std::span<const ScoredToken> chunk, int64_t) {
    append_shares(log_probs,
                  tp_.all_gather_json(Json::array({score_chunk(hidden, chunk, recall).log_probs})),
                  0);
  });
  return log_probs;
}

Tensor LmHead::differentiate(const Scored& scored, int64_t first, const LossGrad& slope,
                             bool with_entropy) const {
  if (scored.log_probs.empty()) return scored.logits.to(at::kFloat);
  std::optional<kernels::Entropy> entropy;
  std::vector<float> entropies(scored.log_probs.size());
  if (with_entropy)
    entropies = kernels::download<float>(entropy.emplace(scored.logits, temperature_).values);

  std::vector<float> by_log_prob;
  std::vector<float> by_entropy;
  for (int64_t row = 0; row < std::ssize(entropies); ++row) {
    const HeadOutput slopes = slope(first + row, {scored.log_probs[row], entropies[row]});
    by_log_prob.push_back(slopes.output);
    by_entropy.push_back(slopes.entropy);
  }
  Tensor grad = kernels_.log_probs_backward(kernels_.upload(by_log_prob), scored.logits,
                                            temperature_, scored.ids);
  if (entropy) grad.addcmul_(entropy->grads, kernels_.upload(by_entropy).unsqueeze(1));
  return grad;
}

Tensor LmHead::backward(const Tensor& hidden, std::span<const ScoredToken> targets,
                        const LossGrad& slope, bool with_entropy,
                        const ActivationCache::Lookup* recall) const {
  const Tensor hidden_grad = kernels_.empty(hidden.sizes(), at::kFloat).zero_();
  for_each_chunk(targets, [&](std::span<const ScoredToken> chunk, int64_t first) {
    const Scored scored = score_chunk(hidden, chunk, recall);
    first += own_rows(std::ssize(chunk)).first;
    const Tensor grad =
        project_backward(differentiate(scored, first, slope, with_entropy), scored.normed);
    hidden_grad.index_add_(0, scored.rows,
                           kernels_.norm_backward(grad, scored.hidden, final_norm_, norm_, {}));
  });
  return tp_.all_reduce(hidden_grad);
}

Tensor sequence_logits(const Decoder& decoder, const std::vector<int64_t>& ids) {
  TORCH_CHECK(!decoder.shard().is_split, "the decoder must be whole");
  const Range all = {0, std::ssize(ids)};
  const ForwardContext pass = decoder.make_context({ids, {{all, {all}}}});
  return LmHead(decoder, {}).logits(decoder.forward(pass, decoder.embed(pass)));
}

}  // namespace rollmesh::model
