#include "model/modules/expert_exchange.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <numeric>

#include "model/modules/copies.h"
#include "model/modules/slices.h"

namespace rollmesh::model {
namespace {

// Rows sorted by a small number, such as the replica that they go to. Equal rows keep their order.
struct RowOrder {
  RowOrder(const std::vector<int64_t>& keys, int64_t key_count)
      : counts(key_count), sources(keys.size()) {
    for (const int64_t key : keys) ++counts[key];
    std::vector<int64_t> next(key_count);
    std::exclusive_scan(counts.begin(), counts.end(), next.begin(), int64_t{0});
    for (int64_t row = 0; row < std::ssize(keys); ++row) {
      places.push_back(next[keys[row]]++);
      sources[places.back()] = row;
    }
  }

  std::vector<int64_t> counts;   // by key
  std::vector<int64_t> sources;  // the original row of each sorted one
  std::vector<int64_t> places;   // the sorted row of each original one
};

// The number of each token's served adapter, counted from 1, or 0 for the base model.
std::vector<int64_t> number_adapters(const ForwardContext& context, int64_t tokens) {
  std::vector<int64_t> numbers(tokens);
  for (const auto& [rows, adapter] : context.adapted) {
    const auto index = std::ranges::find(context.adapters, adapter) - context.adapters.begin();
    std::fill_n(numbers.begin() + rows.first, rows.size, index + 1);
  }
  return numbers;
}

// Sends `sent[i]` rows to replica i, and returns the `received[i]` rows of each, one after another.
Tensor exchange_rows(const kernels::Kernels& kernels, const comm::ProcessGroup& group,
                     const Tensor& rows, const std::vector<int64_t>& sent,
                     const std::vector<int64_t>& received) {
  std::vector<std::vector<int64_t>> shapes;
  for (const int64_t count : received) shapes.push_back({count, rows.size(1)});
  return concatenate(kernels, group.all_to_all(rows.split_with_sizes(sent), shapes), 0);
}

}  // namespace

// Where the rows of one exchange go. Each of a token's choices is a row of its own.
struct ExpertExchange::Dispatch {
  // The sending side, whose rows are sorted by the replica that they go to:
  std::vector<int64_t> sent;  // by replica
  Tensor sources;
  Tensor places;
  // The experts' side:
  std::vector<int64_t> received;  // by replica
  kernels::ExpertGroups groups;
  // If any rows have served adapters, the experts' side sorts its rows by adapter with these.
  Tensor adapter_sources;
  Tensor adapter_places;
  std::vector<AdaptedRows> adapted;

  [[nodiscard]] int64_t received_rows() const {
    return std::reduce(received.begin(), received.end());
  }
};

ExpertExchange::ExpertExchange(const schema::ExpertsSpec& spec, const ModuleContext& context,
                               const ExpertBank& bank)
    : kernels_(context.kernels),
      group_(*context.ep_group),
      bank_(bank),
      hidden_(spec.hidden),
      experts_(spec.experts),
      slots_(spec.top_k),
      operand_dtype_(context.bfloat16 && kernels_.rounds_activations() ? at::kBFloat16
                                                                       : at::kFloat) {}

ExpertExchange::Dispatch ExpertExchange::plan(const Tensor& choices,
                                              const ForwardContext& context) const {
  const std::vector<int64_t> chosen =
      choices.defined() ? kernels::download<int64_t>(choices) : std::vector<int64_t>();
  const std::vector<int64_t> adapters = number_adapters(context, std::ssize(chosen) / slots_);
  std::vector<int64_t> holders;
  std::vector<std::vector<int64_t>> labels(group_.size());  // each row's local expert and adapter
  for (int64_t choice = 0; choice < std::ssize(chosen); ++choice) {
    const int64_t holder = holders.emplace_back(chosen[choice] * group_.size() / experts_);
    labels[holder].insert(labels[holder].end(),
                          {chosen[choice] - experts_of(holder).first, adapters[choice / slots_]});
  }
  const RowOrder by_holder(holders, group_.size());
  Dispatch dispatch = {by_holder.counts, kernels_.upload(by_holder.sources),
                       kernels_.upload(by_holder.places)};

  std::vector<comm::Message> messages;
  for (const std::vector<int64_t>& each : labels)
    messages.push_back({.tensors = {at::tensor(each)}});
  std::vector<int32_t> experts;
  std::vector<int64_t> numbers;
  for (const comm::Message& message : group_.exchange_messages(std::move(messages))) {
    const std::vector<int64_t> pairs = kernels::download<int64_t>(message.tensors.at(0));
    dispatch.received.push_back(std::ssize(pairs) / 2);
    for (std::size_t at = 0; at < pairs.size(); at += 2) {
      experts.push_back(static_cast<int32_t>(pairs[at]));
      numbers.push_back(pairs[at + 1]);
    }
  }
  // The bank needs a row, so a replica that gets none computes one that is skipped.
  if (experts.empty()) experts = {-1};
  Tensor local_choices = kernels_.upload(experts).unsqueeze(1);
  if (std::ranges::any_of(numbers, [](int64_t number) { return number > 0; })) {
    const RowOrder by_adapter(numbers, std::ssize(context.adapters) + 1);
    dispatch.adapter_sources = kernels_.upload(by_adapter.sources);
    dispatch.adapter_places = kernels_.upload(by_adapter.places);
    local_choices = local_choices.index_select(0, dispatch.adapter_sources);
    Range rows = {0, by_adapter.counts.front()};
    for (std::size_t index = 0; index < context.adapters.size(); ++index) {
      rows = {rows.end(), by_adapter.counts[index + 1]};
      if (rows.size > 0) dispatch.adapted.push_back({rows, context.adapters[index]});
    }
  }
  dispatch.groups = bank_.group(local_choices);
  return dispatch;
}

Tensor ExpertExchange::send(const Dispatch& dispatch, const Tensor& values, int64_t choices_per_row,
                            int64_t width, at::ScalarType dtype) const {
  const Tensor rows =
      exchange_rows(kernels_, group_,
                    values.defined() ? select_rows(kernels_, values.to(dtype).reshape({-1, width}),
                                                   dispatch.sources.div(choices_per_row, "floor"))
                                     : kernels_.empty({0, width}, dtype),
                    dispatch.sent, dispatch.received);
  if (rows.size(0) == 0) return kernels_.empty({1, width}, dtype).zero_();
  return dispatch.adapted.empty() ? rows : rows.index_select(0, dispatch.adapter_sources);
}

Tensor ExpertExchange::send_back(const Dispatch& dispatch, const Tensor& rows) const {
  const Tensor in_order = dispatch.adapted.empty() ? rows_of(rows, {0, dispatch.received_rows()})
                                                   : rows.index_select(0, dispatch.adapter_places);
  return select_rows(kernels_,
                     exchange_rows(kernels_, group_, in_order, dispatch.received, dispatch.sent),
                     dispatch.places);
}

std::vector<Tensor> ExpertExchange::forward(const Tensor& x, const Tensor& choices,
                                            const ForwardContext& context) const {
  if (context.exchange_rows > 0) return forward_gathered(x, choices, context.exchange_rows);
  const Dispatch dispatch = plan(choices, context);
  const ServedAdapters served = {.adapted = dispatch.adapted};
  // Each statement frees the rows that it has read, which keeps the peak memory down.
  Tensor expanded =
      bank_.expand(send(dispatch, x, slots_, hidden_, operand_dtype_), dispatch.groups, served);
  std::vector<Tensor> terms = bank_.contract(expanded, dispatch.groups, served);
  expanded.reset();
  for (Tensor& term : terms) term = send_back(dispatch, term);
  return terms;
}

ExpertBank::Grads ExpertExchange::backward(const Tensor& dy, const Tensor& x,
                                           const kernels::Routes& routes) const {
  const Dispatch dispatch = plan(routes.choices, {});
  ExpertBank::Grads grads;
  {
    const Tensor inputs = send(dispatch, x, slots_, hidden_, operand_dtype_);
    const Tensor output_grads = send(dispatch, dy, slots_, hidden_, operand_dtype_);
    const Tensor weights = send(dispatch, routes.weights, 1, 1, at::kFloat);
    grads = bank_.backward(output_grads, inputs, bank_.expand(inputs, dispatch.groups, {}),
                           dispatch.groups, weights);
  }
  grads.x = send_back(dispatch, grads.x);
  grads.weights = send_back(dispatch, grads.weights).view({-1, slots_});
  if (!x.defined()) return {};
  grads.x = kernels_.combine(grads.x, grads.weights.new_ones(grads.weights.sizes()), {});
  return grads;
}

Tensor ExpertExchange::gather(const Tensor& values, const Tensor& padding) const {
  if (values.defined()) rows_of(padding, {0, values.size(0)}).copy_(values);
  return at::cat(group_.all_to_all(std::vector(group_.size(), padding),
                                   std::vector(group_.size(), padding.sizes().vec())));
}

std::vector<Tensor> ExpertExchange::forward_gathered(const Tensor& x, const Tensor& choices,
                                                     int64_t rows) const {
  const Tensor inputs = gather(x, kernels_.empty({rows, hidden_}, operand_dtype_).zero_());
  const Range own = experts_of(group_.rank());
  const Tensor local =
      gather(choices, kernels_.empty({rows, slots_}, at::kInt).fill_(-1)).sub_(own.first);
  const kernels::ExpertGroups groups =
      bank_.group(local.masked_fill_(local.lt(0).logical_or(local.ge(own.size)), -1));
  std::vector<Tensor> terms = bank_.contract(bank_.expand(inputs, groups, {}), groups, {});
  const std::vector<std::vector<int64_t>> shapes(group_.size(), {rows * slots_, hidden_});
  for (Tensor& term : terms) {
    // Only one replica's row for a choice is not zero, so the sum has that row's bits.
    term = at::stack(group_.all_to_all(term.chunk(group_.size()), shapes)).sum(0);
    if (x.defined()) term = rows_of(term, {0, choices.numel()});
  }
  return terms;
}

}  // namespace rollmesh::model
