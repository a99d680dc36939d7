#include "calls/train_task.h"

#include <algorithm>

#include "schema/episode.h"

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

// Lets the workers free what they have stored for the group.
void release_results(schema::Group& group) { group.on_worker = group.teacher_states = {}; }

}  // namespace

void TrainTask::score_batch(std::deque<schema::Group>& batch) {
  for (const Range mini_batch : split_batch(batch.front(), updates_.mini_batches))
    trainers_.front().score(groups_in(batch, mini_batch), train::Participation::counted, {});
}

void TrainTask::fire(dataflow::Ports& ports) {
  schema::StepRecord& record = step_.record;
  auto group = ports.take<schema::Group>(schema::items::group);
  const int64_t size = group.batch_size;
  const int64_t first_end =
      updates_.splits_groups ? 0 : split_batch(group, updates_.mini_batches).front().end();
  record.step = group.step;
  record.groups.resize(size);
  step_.arrived.resize(size);
  step_.arrived[group.index] = true;
  record.groups[group.index] = std::move(group);

  const int64_t in_order =
      std::find(step_.arrived.begin() + step_.added_early, step_.arrived.end(), false) -
      step_.arrived.begin();
  for (; step_.added_early < std::min(in_order, first_end); ++step_.added_early)
    add(record.groups[step_.added_early], updates_.iterations == 1);
  if (in_order < size) return;

  run_updates(make_mini_batches(), [&] { ports.check_cancelled(); });
  std::ranges::for_each(record.groups, release_results);
  record.metrics["train_seconds"] = take_seconds();
  ports.emit(schema::items::record, std::exchange(step_, {}).record);
}

void TrainTask::add(schema::Group& group, bool is_last_use) {
  for (ModelTrainer& trainer : trainers_) trainer.add(group);
  if (is_last_use) release_results(group);
}

std::vector<TrainTask::MiniBatch> TrainTask::make_mini_batches() {
  std::vector<schema::Group>& groups = step_.record.groups;
  std::vector<MiniBatch> mini_batches;
  if (!updates_.splits_groups) {
    for (const Range range : split_batch(groups.front(), updates_.mini_batches))
      mini_batches.push_back(groups_in(groups, range));
    return mini_batches;
  }
  const int64_t group_size = std::ssize(schema::list_episodes(groups.front().samples));
  const int64_t episodes = (std::ssize(groups) - groups.front().spare) * group_size;
  mini_batches.resize(std::clamp<int64_t>(episodes, 1, updates_.mini_batches));
  for (int64_t index = 0; index < std::ssize(mini_batches); ++index) {
    const Range own = split_evenly(episodes, std::ssize(mini_batches), index);
    for (int64_t at = own.first / group_size; at * group_size < own.end(); ++at) {
      schema::Group& part = step_.parts.emplace_back(groups[at]);
      int64_t number = at * group_size;
      for (const std::span<schema::Sample> episode : schema::list_episodes(part.samples)) {
        const bool is_left_out = intersect(own, {number++, 1}).size == 0;
        for (schema::Sample& sample : episode) sample.is_left_out = is_left_out;
      }
      mini_batches[index].push_back(&part);
    }
  }
  return mini_batches;
}

void TrainTask::run_updates(const std::vector<MiniBatch>& mini_batches, const CancelCheck& check) {
  // The first update gets its old log-probabilities and values from its own forward pass. The later
  // mini-batches must be scored now, before the weights change.
  for (ModelTrainer& trainer : trainers_) {
    for (const MiniBatch& later : std::span(mini_batches).subspan(1))
      trainer.score(later, train::Participation::trained, check);
    if (updates_.iterations > 1) trainer.score_in_update(mini_batches.front());
  }
  const train::LrSchedule& schedule = first_trainer().model().optimizer_config().schedule;
  const int64_t step = step_.record.step;
  const int64_t per_pass = std::ssize(mini_batches);
  const int64_t earlier = (step - 1) * updates_.mini_batches * updates_.iterations;
  int64_t count = per_pass * updates_.iterations;
  if (schedule.counts_updates) count = std::clamp<int64_t>(schedule.steps - earlier, 1, count);
  for (int64_t index = 0; index < count; ++index) {
    const std::span<schema::Group* const> groups = mini_batches[index % per_pass];
    for (schema::Group* group : groups.subspan(index == 0 ? step_.added_early : 0))
      add(*group, index + per_pass >= count);
    record_update(
        ModelTrainer::update(trainers_, schedule.counts_updates ? earlier + index + 1 : step,
                             index == 0 ? check : CancelCheck()),
        index, count);
  }
}

void TrainTask::record_update(const std::vector<schema::Metrics>& results, int64_t index,
                              int64_t count) {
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
