#pragma once

#include <deque>
#include <functional>
#include <string>

#include "dataflow/task.h"
#include "schema/rollout.h"

// Tasks that control when a step's groups move on through a graph. None of them uses a model.
namespace rollmesh::algorithms {

using Groups = std::deque<schema::Group>;
using GroupAction = std::function<void(Groups&)>;

// Calls `action` with each group on its own, and passes the group on.
std::unique_ptr<dataflow::Task> on_each_group(GroupAction action);
// Passes every group on, but calls `action` with a step's first group before it does so.
std::unique_ptr<dataflow::Task> before_first_group(GroupAction action);
// Holds a step's groups back until all have arrived, and calls `action` with them in batch order.
std::unique_ptr<dataflow::Task> after_last_group(GroupAction action);
// Each time that it fires, the task calls `action` with no groups, takes a credit from each of
// `inputs`, and emits a credit on each of `outputs`.
std::unique_ptr<dataflow::Task> on_each_credit(std::vector<std::string> inputs,
                                               std::vector<std::string> outputs,
                                               GroupAction action);

// Passes groups on, and spends one `train_permit` credit on each step.
std::unique_ptr<dataflow::Task> await_train_permit();
// Emits a batch's groups one by one, and spends one `train_permit` credit on each batch.
std::unique_ptr<dataflow::Task> split_batch();

// Dynamic sampling, as in DAPO. While a step has fewer than `rows` groups whose rewards differ, the
// task asks for another batch with a `weights` credit, at most `resample` times. It then emits all
// the groups as one step. Groups with equal rewards, and any beyond `rows`, come last and are
// marked as spare. The task ends after the last of `steps`.
std::unique_ptr<dataflow::Task> select_groups(int64_t rows, int64_t resample, Range steps);

}  // namespace rollmesh::algorithms
