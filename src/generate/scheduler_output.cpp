#include "generate/scheduler_output.h"

#include <ATen/ops/tensor.h>

namespace rollmesh::generate {
namespace {

// Calls `number` on each integer of the output in order, and `size` on each list before its items.
// The structured bindings stop compiling if a struct gains a field that is not visited.
template <class Output, class Number, class Size>
void walk(Output& output, const Number& number, const Size& size) {
  const auto each = [&](auto& list, const auto& visit) {
    size(list);
    for (auto& item : list) visit(item);
  };
  const auto range = [&](auto& run) {
    auto& [first, count] = run;
    number(first);
    number(count);
  };
  const auto transfer = [&](auto& item) {
    auto& [request, slots, state_slot] = item;
    number(request);
    each(slots, range);
    number(state_slot);
  };
  const auto image = [&](auto& span) {
    auto& [tokens, key, first_feature, grid_width, extra_layers, is_bidirectional, features] = span;
    int64_t flag = is_bidirectional ? 1 : 0;
    // NOLINTNEXTLINE(misc-const-correctness): decoding writes it
    schema::ResultHandle handle = features ? *features : schema::ResultHandle();
    range(tokens);
    number(key);
    number(first_feature);
    number(grid_width);
    number(extra_layers);
    number(flag);
    number(handle.worker);
    number(handle.id);
    if constexpr (!std::is_const_v<std::remove_reference_t<decltype(span)>>) {
      is_bidirectional = flag != 0;
      features = std::make_shared<const schema::ResultHandle>(handle);
    }
  };
  auto& [imports, packed, adapted, exports, pending, resolved_ids, experts] = output;
  auto& [ids, segments, images] = packed;
  each(imports, transfer);
  each(ids, number);
  each(segments, [&](auto& segment) {
    // Only the stages themselves mark segments as bidirectional, from the batch's images.
    [[maybe_unused]] auto& [queries, keys, state, is_bidirectional] = segment;
    auto& [from, to] = state;
    range(queries);
    each(keys, range);
    number(from);
    number(to);
  });
  each(images, [&](auto& spans) { each(spans, image); });
  each(adapted, [&](auto& item) {
    auto& [rows, adapter] = item;
    range(rows);
    number(adapter);
  });
  each(exports, transfer);
  each(pending, [&](auto& token) {
    auto& [row, source] = token;
    number(row);
    number(source);
  });
  each(resolved_ids, number);
  auto& [runs, exchange_rows] = experts;
  number(runs);
  number(exchange_rows);
}

}  // namespace

at::Tensor encode(const SchedulerOutput& output) {
  std::vector<int64_t> numbers;
  walk(
      output, [&](int64_t value) { numbers.push_back(value); },
      [&](const auto& list) { numbers.push_back(std::ssize(list)); });
  return at::tensor(numbers);
}

SchedulerOutput decode(const at::Tensor& tensor) {
  const std::vector<int64_t> numbers = kernels::download<int64_t>(tensor);
  std::size_t at = 0;
  SchedulerOutput output;
  walk(
      output, [&](int64_t& value) { value = numbers.at(at++); },
      [&](auto& list) {
        const auto size = static_cast<std::size_t>(numbers.at(at++));
        TORCH_CHECK(size <= numbers.size() - at, "a list is longer than its tensor");
        list.resize(size);
      });
  return output;
}

}  // namespace rollmesh::generate
