#include "algorithms/step_tasks.h"

#include <algorithm>

#include "algorithms/advantages.h"

namespace rollmesh::algorithms {
namespace {

namespace items = schema::items;

// Gathers a batch's groups, and later emits groups one per firing. The batch's last input item
// stays on its edge until all have been emitted, because a task fires only while it has an input.
class BatchBuffer {
 public:
  // Takes one group. Returns the whole batch, sorted by index, if that group completes it.
  std::optional<Groups> gather(dataflow::Ports& ports) {
    if (!outgoing_.empty()) return std::nullopt;
    const schema::Group& newest =
        gathered_.emplace_back(std::move(ports.peek<schema::Group>(items::group)));
    if (std::ssize(gathered_) < newest.batch_size) {
      ports.drop(items::group);
      return std::nullopt;
    }
    std::ranges::sort(gathered_, {}, &schema::Group::index);
    return std::exchange(gathered_, {});
  }

  void start_emitting(Groups groups) { outgoing_ = std::move(groups); }

  // Emits a group if any is waiting, and returns whether that was the last one.
  bool emit_next(dataflow::Ports& ports) {
    if (outgoing_.empty()) return false;
    ports.emit(items::group, std::move(outgoing_.front()));
    outgoing_.pop_front();
    if (outgoing_.empty()) ports.drop(items::group);
    return outgoing_.empty();
  }

 private:
  Groups gathered_;
  Groups outgoing_;
};

class SelectTask final : public dataflow::Task {
 public:
  SelectTask(int64_t rows, int64_t resample, Range steps)
      : rows_(rows), resample_(resample), step_(steps.first), end_(steps.end()) {}

  void fire(dataflow::Ports& ports) override {
    if (std::optional<Groups> batch = buffer_.gather(ports)) {
      for (schema::Group& group : *batch) {
        (has_equal_rewards(group) || std::ssize(chosen_) == rows_ ? spares_ : chosen_)
            .push_back(std::move(group));
      }
      if (std::ssize(chosen_) < rows_ && extra_batches_++ < resample_) {
        ports.drop(items::group);
        ports.emit(items::weights, {});
        return;
      }
      buffer_.start_emitting(take_step());
    }
    if (buffer_.emit_next(ports) && ++step_ == end_) ports.finish();
  }

 private:
  // Numbers the chosen groups, and then the spares, as the batch of one step.
  Groups take_step() {
    extra_batches_ = 0;
    const int64_t spare = std::ssize(spares_);
    Groups all = std::exchange(chosen_, {});
    for (schema::Group& group : std::exchange(spares_, {})) all.push_back(std::move(group));
    for (int64_t index = 0; index < std::ssize(all); ++index) {
      schema::Group& group = all[index];
      group.step = step_;
      group.index = index;
      group.batch_size = std::ssize(all);
      group.spare = spare;
    }
    return all;
  }

  int64_t rows_;
  int64_t resample_;
  int64_t step_;
  int64_t end_;
  int64_t extra_batches_ = 0;  // the extra batches asked for in this step
  BatchBuffer buffer_;
  Groups chosen_;
  Groups spares_;
};

}  // namespace

std::unique_ptr<dataflow::Task> on_each_group(GroupAction action) {
  return dataflow::make_task([action = std::move(action)](dataflow::Ports& ports) {
    Groups one;
    one.push_back(ports.take<schema::Group>(items::group));
    action(one);
    ports.emit(items::group, std::move(one.front()));
  });
}

std::unique_ptr<dataflow::Task> before_first_group(GroupAction action) {
  return on_each_group([action = std::move(action), remaining = int64_t{0}](Groups& one) mutable {
    if (remaining == 0) {
      action(one);
      remaining = one.front().batch_size;
    }
    --remaining;
  });
}

std::unique_ptr<dataflow::Task> after_last_group(GroupAction action) {
  return dataflow::make_task(
      [action = std::move(action), buffer = BatchBuffer()](dataflow::Ports& ports) mutable {
        if (std::optional<Groups> batch = buffer.gather(ports)) {
          action(*batch);
          buffer.start_emitting(std::move(*batch));
        }
        buffer.emit_next(ports);
      });
}

std::unique_ptr<dataflow::Task> on_each_credit(std::vector<std::string> inputs,
                                               std::vector<std::string> outputs,
                                               GroupAction action) {
  return dataflow::make_task([inputs = std::move(inputs), outputs = std::move(outputs),
                              action = std::move(action)](dataflow::Ports& ports) {
    Groups none;
    action(none);
    for (const std::string& item : inputs) ports.drop(item);
    for (const std::string& item : outputs) ports.emit(item, {});
  });
}

std::unique_ptr<dataflow::Task> split_batch() {
  return dataflow::make_task([next = int64_t{0}](dataflow::Ports& ports) mutable {
    auto& [step, groups, encode_images] = ports.peek<schema::Batch>(items::batch);
    if (const auto encode = std::exchange(encode_images, {}))
      encode(groups, [&ports] { ports.check_cancelled(); });
    schema::Group group = std::move(groups.at(next));
    group.step = step;
    group.index = next;
    group.batch_size = std::ssize(groups);
    next = (next + 1) % group.batch_size;
    ports.emit(items::group, std::move(group));
    if (next > 0) return;
    ports.drop(items::batch);
    ports.drop(items::train_permit);
  });
}

std::unique_ptr<dataflow::Task> await_train_permit() {
  return dataflow::make_task([passed = int64_t{0}](dataflow::Ports& ports) mutable {
    auto group = ports.take<schema::Group>(items::group);
    passed = (passed + 1) % group.batch_size;
    if (passed == 0) ports.drop(items::train_permit);
    ports.emit(items::group, std::move(group));
  });
}

std::unique_ptr<dataflow::Task> select_groups(int64_t rows, int64_t resample, Range steps) {
  return std::make_unique<SelectTask>(rows, resample, steps);
}

}  // namespace rollmesh::algorithms
