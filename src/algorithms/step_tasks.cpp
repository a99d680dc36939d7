#include "algorithms/step_tasks.h"

#include <algorithm>

#include "algorithms/advantages.h"

namespace rollmesh::algorithms {
namespace {

namespace items = schema::items;

// Gathers a batch, and lets groups out one at a time. The batch's last item stays on its edge
// meanwhile, so that the task goes on firing.
class Hold {
 public:
  // Returns the batch, in order, in the firing that completes it.
  std::optional<Groups> gather(dataflow::Ports& ports) {
    if (!leaving_.empty()) return std::nullopt;
    const schema::Group& newest =
        gathered_.emplace_back(std::move(ports.peek<schema::Group>(items::group)));
    if (std::ssize(gathered_) < newest.batch_size) {
      ports.drop(items::group);
      return std::nullopt;
    }
    std::ranges::sort(gathered_, {}, &schema::Group::index);
    return std::exchange(gathered_, {});
  }

  void open(Groups groups) { leaving_ = std::move(groups); }

  // Returns whether it sent the last.
  bool let_out(dataflow::Ports& ports) {
    if (leaving_.empty()) return false;
    ports.emit(items::group, std::move(leaving_.front()));
    leaving_.pop_front();
    if (leaving_.empty()) ports.drop(items::group);
    return leaving_.empty();
  }

 private:
  Groups gathered_;
  Groups leaving_;
};

class Select final : public dataflow::Task {
 public:
  Select(int64_t rows, int64_t resample, Range steps)
      : rows_(rows), resample_(resample), step_(steps.first), end_(steps.end()) {}

  void fire(dataflow::Ports& ports) override {
    if (std::optional<Groups> batch = hold_.gather(ports)) {
      for (schema::Group& group : *batch) {
        (has_equal_rewards(group) || std::ssize(chosen_) == rows_ ? spares_ : chosen_)
            .push_back(std::move(group));
      }
      if (std::ssize(chosen_) < rows_ && rounds_++ < resample_) {
        ports.drop(items::group);
        ports.emit(items::weights, {});
        return;
      }
      hold_.open(take_step());
    }
    if (hold_.let_out(ports) && ++step_ == end_) ports.finish();
  }

 private:
  Groups take_step() {
    rounds_ = 0;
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
  int64_t rounds_ = 0;
  Hold hold_;
  Groups chosen_;
  Groups spares_;
};

}  // namespace

std::unique_ptr<dataflow::Task> edit_groups(std::function<void(schema::Group&)> edit) {
  return dataflow::make_task([edit = std::move(edit)](dataflow::Ports& ports) {
    auto group = ports.take<schema::Group>(items::group);
    edit(group);
    ports.emit(items::group, std::move(group));
  });
}

std::unique_ptr<dataflow::Task> before_first_group(Action action) {
  return edit_groups(
      [action = std::move(action), left = int64_t{0}](const schema::Group& group) mutable {
        if (left == 0) {
          action();
          left = group.batch_size;
        }
        --left;
      });
}

std::unique_ptr<dataflow::Task> after_last_group(std::function<void(Groups&)> edit) {
  return dataflow::make_task(
      [edit = std::move(edit), hold = Hold()](dataflow::Ports& ports) mutable {
        if (std::optional<Groups> batch = hold.gather(ports)) {
          edit(*batch);
          hold.open(std::move(*batch));
        }
        hold.let_out(ports);
      });
}

std::unique_ptr<dataflow::Task> before_weights(Action action) {
  return dataflow::make_task([action = std::move(action)](dataflow::Ports& ports) {
    action();
    ports.drop(items::weights);
    ports.emit(items::weights, {});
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
  return std::make_unique<Select>(rows, resample, steps);
}

}  // namespace rollmesh::algorithms
