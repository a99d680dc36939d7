#pragma once

#include <deque>
#include <functional>

#include "dataflow/task.h"
#include "schema/rollout.h"

// Calls that pass a step's items on, and act at one point of it or hold them back.
namespace rollmesh::algorithms {

using Action = std::function<void()>;
using Groups = std::deque<schema::Group>;

std::unique_ptr<dataflow::Task> edit_groups(std::function<void(schema::Group&)> edit);
std::unique_ptr<dataflow::Task> before_first_group(Action action);
// It holds a step's groups back until it has them all, and `edit` gets them in the batch's order.
std::unique_ptr<dataflow::Task> after_last_group(std::function<void(Groups&)> edit);
std::unique_ptr<dataflow::Task> before_weights(Action action);
// It spends a `leave` credit on each step.
std::unique_ptr<dataflow::Task> await_train_permit();

// Dynamic sampling. While a step has fewer than `rows` groups whose rewards differ, it sends a
// `weights` credit for another batch, at most `resample` times. Then it passes all the groups on as
// one step of `steps`, with those that are flat or too many as spares. It ends after the last.
std::unique_ptr<dataflow::Task> select_groups(int64_t rows, int64_t resample, Range steps);

}  // namespace rollmesh::algorithms
