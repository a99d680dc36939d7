#include "calls/trainer.h"

#include <cmath>

#include "calls/groups.h"
#include "calls/wire.h"

namespace rollmesh::calls {
namespace {

// A worker's state within an update.
struct Update {
  Update(const model::Decoder& decoder, const Json& settings, MakeLoss make_loss)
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

Trainer::Trainer(HostedModel& model, const model::Distribution& distribution, const Json& loss,
                 MakeLoss make_loss)
    : model_(&model), loss_(make_loss(loss)), balancer_(model.group().replicas()) {
  const Json settings = {{"model", model.name()},
                         {"layout", model.group().placement().layout},
                         {"distribution", distribution},
                         {"loss", loss}};
  model.group().all("start_training", {settings}).get();
}

void Trainer::add(const spec::Group& group) {
  const Json arguments = {{"model", model_->name()}, {"group", send_group(group)}};
  additions_.push_back(model_->group().one(balancer_.assign(count_trained_tokens(group, *loss_)),
                                           "train", {arguments}, {group.whole}));
}

std::vector<spec::Metrics> Trainer::update(std::span<Trainer> trainers, int64_t step,
                                           const Check& check) {
  std::vector<control::Future> futures;
  for (Trainer& trainer : trainers) futures.push_back(trainer.reduce(check));
  std::vector<Json> arguments;
  for (std::size_t index = 0; index < trainers.size(); ++index) {
    arguments.push_back(trainers[index].gather_sums(futures[index], step, check));
  }
  if (check) check();
  for (std::size_t index = 0; index < trainers.size(); ++index) {
    futures[index] = trainers[index].model_->group().all("update", {arguments[index]});
  }
  std::vector<spec::Metrics> metrics;
  for (std::size_t index = 0; index < trainers.size(); ++index) {
    metrics.push_back(trainers[index].finish(futures[index], step));
  }
  return metrics;
}

std::vector<control::Answer> Trainer::await(control::Future future, const Check& check) {
  std::vector<control::Answer> answers = future.get(check);
  for (const control::Answer& answer : answers) seconds_[answer.worker] += answer.seconds;
  return answers;
}

control::Future Trainer::reduce(const Check& check) {
  // Replicas wait here and not in a collective, where a long wait would count as a failure.
  for (const control::Future& addition : std::exchange(additions_, {})) await(addition, check);
  balancer_ = spec::Balancer(model_->group().replicas());
  return model_->group().all("reduce", {{{"model", model_->name()}}});
}

Json Trainer::gather_sums(control::Future reduction, int64_t step, const Check& check) {
  sums_ = {};
  double squares = 0;
  for (const control::Answer& answer : await(std::move(reduction), check)) {
    sums_.add(answer.value.body.at("sums").get<train::Sums>());
    squares += answer.value.body.at("squares").get<double>();
  }
  if (loss_->aggregation() == train::Aggregation::sum)
    sums_.denominator = std::min(sums_.denominator, 1.0);
  return {{"model", model_->name()},
          {"step", step},
          {"denominator", sums_.denominator},
          {"squares", squares}};
}

spec::Metrics Trainer::finish(control::Future change, int64_t step) {
  const Json result = await(std::move(change), {}).front().value.body;
  model_->set_version(result.at("version"));
  const double norm = result.at("norm");
  spec::Metrics metrics = {{"loss", sums_.denominator > 0 ? sums_.loss / sums_.denominator : 0},
                           {"grad_norm", norm},
                           {"lr", model_->optimization().schedule.rate(step)},
                           {"skipped_updates", std::isfinite(norm) ? 0 : 1},
                           {"trained_tokens", static_cast<double>(sums_.fed_tokens)}};
  if (model_->group().placement().layout.reuse_tokens > 0)
    metrics["reused_tokens"] = real(sums_.reused_tokens);
  if (!model_->model().scalar_head) metrics["logprob_gap"] = sums_.log_prob_gap;
  if (const char* name = loss_->mark_name()) {
    metrics[name] = static_cast<double>(sums_.true_marks) /
                    static_cast<double>(std::max<int64_t>(1, sums_.marks));
  }
  return metrics;
}

control::Calls trainer_calls(Host& host, MakeLoss make_loss) {
  const auto updates = std::make_shared<std::map<std::string, std::unique_ptr<Update>>>();
  const auto update_of = [&host, updates](const control::Request& request) -> Update& {
    if (host.model(request).is_away(&model::Bucket::grads)) {
      throw std::logic_error("its training state is not in memory");
    }
    return *updates->at(request.arguments().at("model"));
  };
  control::Calls calls;
  calls["start_training"] = [&host, updates, make_loss](control::Request& request) {
    const auto& decoder = host.model(request).decoder;
    (*updates)[request.arguments().at("model")] =
        std::make_unique<Update>(*decoder, request.arguments(), make_loss);
    for (const model::Bucket& bucket : decoder->weights().buckets()) {
      if (model::Offload::is_away(bucket.grads)) continue;
      bucket.grads.zero_();  // a cancelled run may have left some
      bucket.own.grad.zero_();
    }
  };
  calls["train"] = [&host, update_of](control::Request& request) {
    Update& update = update_of(request);
    update.accumulator.reuse(host.model(request).memo);
    update.accumulator.add(
        update.groups.emplace_back(receive_group(host, request.arguments().at("group"))));
  };
  calls["reduce"] = [&host, update_of](control::Request& request) {
    Update& update = update_of(request);
    const train::Sums sums = update.accumulator.finish();
    request.answer({{{"sums", sums}, {"squares", host.model(request).optimizer->sum_squares()}}});
    update.groups.clear();
  };
  calls["update"] = [&host](control::Request& request) {
    const Json& arguments = request.arguments();
    host.model(request).memo.reset();
    const double norm = host.model(request).optimizer->update(
        arguments.at("step"), arguments.at("denominator"), arguments.at("squares"));
    request.answer({{{"norm", norm}, {"version", host.decoder(request).weights().version()}}});
  };
  return calls;
}

}  // namespace rollmesh::calls
