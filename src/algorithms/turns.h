#pragma once

#include <functional>

#include "flow/task.h"

// Calls that pass their items on unchanged, and act at one point of each step. They move weights
// and training state between the turns of the calls that use them.
namespace rollmesh::algorithms {

using Action = std::function<void()>;

std::unique_ptr<flow::Task> before_first_group(Action action);
// It holds a step's groups back until it has them all.
std::unique_ptr<flow::Task> after_last_group(Action action);
std::unique_ptr<flow::Task> before_weights(Action action);

}  // namespace rollmesh::algorithms
