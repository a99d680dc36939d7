#include "train/train_call.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/stopwatch.h"

namespace rollmesh::train {

TrainCall::TrainCall(const model::Decoder& decoder, Optimizer& optimizer,
                     const spec::Layout& layout, const Training& training,
                     std::unique_ptr<const Loss> loss)
    : training_(training),
      loss_(std::move(loss)),
      accumulator_(decoder, layout, training.distribution, *loss_),
      optimizer_(optimizer) {}

void TrainCall::fire(flow::Ports& ports) {
  const Stopwatch watch;
  const auto check = [&] { ports.check_cancelled(); };
  spec::Record& record = step_.record;
  auto group = ports.take<spec::Group>(spec::items::group);
  const int64_t size = group.batch_size;
  record.step = group.step;
  record.groups.resize(size);
  step_.arrived.resize(size);
  step_.arrived[group.index] = true;
  record.groups[group.index] = std::move(group);

  const int64_t updates = std::min(training_.updates, size);
  const int64_t in_order =
      std::find(step_.arrived.begin() + step_.added, step_.arrived.end(), false) -
      step_.arrived.begin();
  add_groups(std::min(in_order, share(size, updates, 0).end()), check);
  if (in_order == size) run_updates(updates, check);
  step_.train_seconds += watch.seconds();
  if (in_order < size) return;

  record.metrics["train_seconds"] = step_.train_seconds;
  ports.emit(spec::items::record, std::exchange(step_, {}).record);
}

void TrainCall::add_groups(int64_t end, const Accumulator::Check& check) {
  while (step_.added < end) accumulator_.add(step_.record.groups[step_.added++], check);
}

void TrainCall::run_updates(int64_t updates, const Accumulator::Check& check) {
  auto& [step, groups, metrics] = step_.record;
  for (int64_t update = 0; update < updates; ++update) {
    const Accumulator::Check while_unchanged = [&] {
      if (update == 0) check();
    };
    add_groups(share(std::ssize(groups), updates, update).end(), while_unchanged);
    const Sums sums = accumulator_.finish(while_unchanged);
    const double norm = optimizer_.update(step, sums.denominator);
    const double loss = sums.denominator > 0 ? sums.loss / sums.denominator : 0;
    metrics["loss"] += loss / static_cast<double>(updates);
    metrics["grad_norm"] += norm / static_cast<double>(updates);
    metrics["skipped_updates"] += std::isfinite(norm) ? 0 : 1;
    metrics["trained_tokens"] += static_cast<double>(sums.fed_tokens);
    if (update == 0) metrics["logprob_gap"] = sums.log_prob_gap;
  }
  metrics["lr"] = optimizer_.schedule().rate(step);
}

}  // namespace rollmesh::train
