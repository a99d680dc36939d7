#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "control/controller.h"
#include "spec/rollout.h"

namespace rollmesh::algorithms {

// What a run asks of the program around it. All of it is called on the thread that started the run.
struct Front {
  std::function<std::optional<spec::Batch>()> next_batch;
  std::function<std::vector<std::optional<double>>(const spec::Group&)> reward;  // per sample
  std::function<void()> poll;  // may throw to cancel the run
};

// The calls `rows`, which sends each `batch`, and `reward`, which scores each `group`.
control::Calls front_calls(const Front& front);

// A call that edits each `group` and passes it on.
std::unique_ptr<control::Call> edit_groups(std::function<void(spec::Group&)> edit);

// A call that hands each item of a name to `observe`.
template <class Item>
std::unique_ptr<control::Call> sink(const char* item, std::function<void(Item)> observe) {
  return flow::make_task([item, observe = std::move(observe)](flow::Ports& ports) {
    observe(ports.take<Item>(item));
  });
}

}  // namespace rollmesh::algorithms
