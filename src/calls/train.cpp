#include "calls/train.h"

#include <algorithm>
#include <cmath>

#include "calls/wire.h"

namespace rollmesh::calls {
namespace {

// A worker's state within an update.
struct Trainer {
  Trainer(const model::Decoder& decoder, const Json& settings, const MakeLoss& make_loss)
      : loss(make_loss(settings.at("loss"))),
        accumulator(decoder, settings.at("layout"), settings.at("distribution"), *loss) {}

  std::unique_ptr<const train::Loss> loss;
  train::Accumulator accumulator;
  std::deque<spec::Group> groups;
};

int64_t count_trained_tokens(const spec::Group& group, const train::Loss& loss) {
  int64_t tokens = 0;
  for (const spec::Sample& sample : group.samples) {
    if (loss.part_of(sample) == train::Part::trained) tokens += std::ssize(sample.tokens);
  }
  return tokens > 0 ? std::ssize(group.prompt.tokens) + tokens : 0;
}

}  // namespace

Train::Train(HostedModel& model, int64_t updates, const model::Distribution& distribution,
             std::unique_ptr<const train::Loss> loss)
    : model_(model),
      updates_(updates),
      loss_(std::move(loss)),
      balancer_(model.group().replicas()) {
  const Json settings = {{"model", model.name()},
                         {"layout", model.group().placement().layout},
                         {"distribution", distribution},
                         {"loss", loss_->describe()}};
  model.group().all("start_training", {settings}).get();
}

void Train::fire(flow::Ports& ports) {
  spec::Record& record = step_.record;
  auto group = ports.take<spec::Group>(spec::items::group);
  const int64_t size = group.batch_size;
  record.step = group.step;
  record.groups.resize(size);
  step_.arrived.resize(size);
  step_.arrived[group.index] = true;
  record.groups[group.index] = std::move(group);

  const int64_t updates = std::min(updates_, size);
  const int64_t in_order =
      std::find(step_.arrived.begin() + step_.added, step_.arrived.end(), false) -
      step_.arrived.begin();
  add_groups(std::min(in_order, share(size, updates, 0).end()));
  if (in_order < size) return;

  update(0, updates, [&] { ports.check_cancelled(); });
  for (int64_t index = 1; index < updates; ++index) update(index, updates, [] {});
  record.metrics["lr"] = model_.optimization().schedule.rate(record.step);
  for (const auto& [worker, seconds] : step_.seconds) {
    record.metrics["train_seconds"] = std::max(record.metrics["train_seconds"], seconds);
  }
  ports.emit(spec::items::record, std::exchange(step_, {}).record);
}

void Train::add_groups(int64_t end) {
  for (; step_.added < end; ++step_.added) {
    spec::Group& group = step_.record.groups[step_.added];
    Json arguments = {{"model", model_.name()}, {"group", *group.whole}};
    for (const spec::Sample& sample : group.samples) {
      arguments["rewards"].push_back(sample.reward);
      arguments["advantages"].push_back(sample.advantage);
    }
    additions_.push_back(model_.group().one(balancer_.assign(count_trained_tokens(group, *loss_)),
                                            "train", {arguments},
                                            {std::exchange(group.whole, {})}));
  }
}

std::vector<control::Answer> Train::await(control::Future future, const Check& check) {
  std::vector<control::Answer> answers = future.get(check);
  for (const control::Answer& answer : answers) step_.seconds[answer.worker] += answer.seconds;
  return answers;
}

void Train::update(int64_t index, int64_t count, const Check& check) {
  auto& [step, groups, metrics] = step_.record;
  const control::WorkerGroup& workers = model_.group();
  add_groups(share(std::ssize(groups), count, index).end());
  // Replicas wait here and not in a collective, where a long wait would count as a failure.
  for (const control::Future& addition : std::exchange(additions_, {})) await(addition, check);
  balancer_ = spec::Balancer(workers.replicas());

  Json arguments = {{"model", model_.name()}, {"step", step}};
  train::Sums sums;
  double squares = 0;
  for (const control::Answer& answer : await(workers.all("reduce", {arguments}), check)) {
    sums.add(answer.value.body.at("sums"));
    squares += answer.value.body.at("squares").get<double>();
  }
  check();
  arguments["denominator"] = sums.denominator;
  arguments["squares"] = squares;
  const Json result = await(workers.all("update", {arguments}), {}).front().value.body;
  model_.set_version(result.at("version"));

  const double norm = result.at("norm");
  const double loss = sums.denominator > 0 ? sums.loss / sums.denominator : 0;
  metrics["loss"] += loss / static_cast<double>(count);
  metrics["grad_norm"] += norm / static_cast<double>(count);
  metrics["skipped_updates"] += std::isfinite(norm) ? 0 : 1;
  metrics["trained_tokens"] += static_cast<double>(sums.fed_tokens);
  if (index == 0) metrics["logprob_gap"] = sums.log_prob_gap;
}

control::Calls train_calls(Host& host, MakeLoss make_loss) {
  const auto trainers = std::make_shared<std::map<std::string, std::unique_ptr<Trainer>>>();
  const auto trainer_of = [&host, trainers](const control::Request& request) -> Trainer& {
    if (model::Offload::is_away(host.decoder(request).weights().buckets().front().grads)) {
      throw std::logic_error("its training state is not in memory");
    }
    return *trainers->at(request.arguments().at("model"));
  };
  control::Calls calls;
  calls["start_training"] = [&host, trainers,
                             make_loss = std::move(make_loss)](control::Request& request) {
    const auto& [decoder, optimizer, offload] = host.model(request);
    (*trainers)[request.arguments().at("model")] =
        std::make_unique<Trainer>(*decoder, request.arguments(), make_loss);
    for (const model::Bucket& bucket : decoder->weights().buckets()) {
      if (model::Offload::is_away(bucket.grads)) continue;
      bucket.grads.zero_();  // a cancelled run may have left some
      bucket.own.grad.zero_();
    }
  };
  calls["train"] = [&host, trainer_of](control::Request& request) {
    const Json& arguments = request.arguments();
    Trainer& trainer = trainer_of(request);
    spec::Group& group = trainer.groups.emplace_back(host.worker.fetch(arguments.at("group")).body);
    for (std::size_t index = 0; index < group.samples.size(); ++index) {
      arguments.at("rewards").at(index).get_to(group.samples[index].reward);
      arguments.at("advantages").at(index).get_to(group.samples[index].advantage);
    }
    trainer.accumulator.add(group);
  };
  calls["reduce"] = [&host, trainer_of](control::Request& request) {
    Trainer& trainer = trainer_of(request);
    const train::Sums sums = trainer.accumulator.finish();
    request.answer({{{"sums", sums}, {"squares", host.model(request).optimizer->sum_squares()}}});
    trainer.groups.clear();
  };
  calls["update"] = [&host](control::Request& request) {
    const Json& arguments = request.arguments();
    const double norm = host.model(request).optimizer->update(
        arguments.at("step"), arguments.at("denominator"), arguments.at("squares"));
    request.answer({{{"norm", norm}, {"version", host.decoder(request).weights().version()}}});
  };
  return calls;
}

}  // namespace rollmesh::calls
