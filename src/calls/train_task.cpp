#include "calls/train_task.h"

#include <algorithm>

namespace rollmesh::calls {
namespace {

// Returns the range of group indices in each of a step's mini-batches. `member` is any group of the
// step's batch.
std::vector<Range> split_batch(const schema::Group& member, int64_t max_updates) {
  const int64_t trained = member.batch_size - member.spare;
  const int64_t updates = std::clamp<int64_t>(trained, 1, max_updates);
  std::vector<Range> mini_batches;
  for (int64_t index = 0; index < updates; ++index)
    mini_batches.push_back(split_evenly(trained, updates, index));
  return mini_batches;
}

template <class Batch>
std::vector<schema::Group*> groups_in(Batch& batch, Range mini_batch) {
  std::vector<schema::Group*> groups;
  for (int64_t index = mini_batch.first; index < mini_batch.end(); ++index)
    groups.push_back(&batch[index]);
  return groups;
}

}  // namespace

void TrainTask::score_batch(std::deque<schema::Group>& batch) {
  for (const Range mini_batch : split_batch(batch.front(), updates_))
    trainers_.front().score(groups_in(batch, mini_batch), train::Participation::counted, {});
}

void TrainTask::fire(dataflow::Ports& ports) {
  schema::StepRecord& record = step_.record;
  auto group = ports.take<schema::Group>(schema::items::group);
  const int64_t size = group.batch_size;
  const std::vector<Range> mini_batches = split_batch(group, updates_);
  record.step = group.step;
  record.groups.resize(size);
  step_.arrived.resize(size);
  step_.arrived[group.index] = true;
  record.groups[group.index] = std::move(group);

  const int64_t in_order =
      std::find(step_.arrived.begin() + step_.added, step_.arrived.end(), false) -
      step_.arrived.begin();
  add_groups(std::min(in_order, mini_batches.front().end()));
  if (in_order < size) return;

  const CancelCheck check = [&] { ports.check_cancelled(); };
  const int64_t updates = std::ssize(mini_batches);
  // The first update gets its old log-probabilities and values from its own forward pass. The later
  // mini-batches must be scored now, before the weights change.
  for (int64_t index = 1; index < updates; ++index) {
    for (ModelTrainer& trainer : trainers_)
      trainer.score(groups_in(record.groups, mini_batches[index]), train::Participation::trained,
                    check);
  }
  update(0, updates, check);
  for (int64_t index = 1; index < updates; ++index) {
    add_groups(mini_batches[index].end());
    update(index, updates, {});
  }
  record.metrics["train_seconds"] = take_seconds();
  ports.emit(schema::items::record, std::exchange(step_, {}).record);
}

void TrainTask::add_groups(int64_t end) {
  for (; step_.added < end; ++step_.added) {
    schema::Group& group = step_.record.groups[step_.added];
    for (ModelTrainer& trainer : trainers_) trainer.add(group);
    group.on_worker = {};
  }
}

void TrainTask::update(int64_t index, int64_t count, const CancelCheck& check) {
  const std::vector<schema::Metrics> results =
      ModelTrainer::update(trainers_, step_.record.step, check);
  for (std::size_t at = 0; at < results.size(); ++at) {
    const std::string prefix = at == 0 ? "" : trainers_[at].model().name() + "/";
    for (const auto& [name, value] : results[at]) {
      double& metric = step_.record.metrics[prefix + name];
      if (name == "lr" || name == "logprob_gap") {
        if (index == 0) metric = value;
      } else if (name == "skipped_updates" || name.ends_with("_tokens")) {
        metric += value;
      } else if (name == "loss" || name == "grad_norm") {
        metric += value / real(count);
      } else if (results[at].at("trained_tokens") > 0) {
        // The other metrics describe the trained tokens, so their mean leaves out empty updates.
        metric += (value - metric) / real(++step_.reports[prefix + name]);
      }
    }
  }
}

// Returns the training time of the busiest worker since the previous call.
double TrainTask::take_seconds() {
  std::map<int64_t, double> by_worker;
  double longest = 0;
  for (ModelTrainer& trainer : trainers_) {
    for (const auto& [worker, seconds] : trainer.take_seconds())
      longest = std::max(longest, by_worker[worker] += seconds);
  }
  return longest;
}

}  // namespace rollmesh::calls
