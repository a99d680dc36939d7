#include "generate/scheduler_output.h"

#include <ATen/ops/tensor.h>

namespace rollmesh::generate {
namespace {

// Calls `number` on each of its numbers in order, and `size` on each list before its items.
template <class AnErrand, class Number, class Size>
void walk(AnErrand& errand, const Number& number, const Size& size) {
  const auto each = [&](auto& list, const auto& visit) {
    size(list);
    for (auto& item : list) visit(item);
  };
  const auto range = [&](auto& run) {
    number(run.first);
    number(run.size);
  };
  const auto move = [&](auto& one) {
    number(one.request);
    each(one.slots, range);
  };
  each(errand.imports, move);
  each(errand.packed.ids, number);
  each(errand.packed.segments, [&](auto& segment) {
    range(segment.queries);
    each(segment.keys, range);
  });
  each(errand.adapted, [&](auto& part) {
    range(part.rows);
    number(part.adapter);
  });
  each(errand.exports, move);
}

}  // namespace

at::Tensor encode(const SchedulerOutput& errand) {
  std::vector<int64_t> numbers;
  walk(
      errand, [&](int64_t value) { numbers.push_back(value); },
      [&](const auto& list) { numbers.push_back(std::ssize(list)); });
  return at::tensor(numbers);
}

SchedulerOutput decode(const at::Tensor& tensor) {
  const std::vector<int64_t> numbers = kernels::download<int64_t>(tensor);
  std::size_t at = 0;
  SchedulerOutput errand;
  walk(
      errand, [&](int64_t& value) { value = numbers.at(at++); },
      [&](auto& list) {
        const auto size = static_cast<std::size_t>(numbers.at(at++));
        TORCH_CHECK(size <= numbers.size() - at, "a list is longer than its errand");
        list.resize(size);
      });
  return errand;
}

}  // namespace rollmesh::generate
