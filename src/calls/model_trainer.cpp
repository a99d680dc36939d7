#include "calls/model_trainer.h"

#include <algorithm>
#include <cmath>

#include "calls/group_transfer.h"
#include "calls/wire.h"

namespace rollmesh::calls {
namespace {

// A worker's state within an update.
struct Update {
  Update(const model::Model& decoder, const Json& settings, MakeLoss make_loss)
      : loss(make_loss(settings.at("loss"))),
        accumulator(decoder, settings.at("options"), settings.at("distribution"), *loss) {}

  std::unique_ptr<const train::Loss> loss;
  train::GradientAccumulator accumulator;
  // Each group is known by the number that it came with.
  std::map<int64_t, schema::Group> trained;
  std::map<int64_t, schema::Group> to_score;
};

using NumberedScores = std::vector<std::pair<int64_t, schema::Scores>>;

NumberedScores list_scores(const train::TokenOutputs& outputs,
                           const std::map<int64_t, schema::Group>& groups) {
  NumberedScores scores;
  for (const auto& [number, group] : groups) scores.emplace_back(number, outputs.of(group));
  return scores;
}

std::vector<const schema::Group*> list_groups(const std::map<int64_t, schema::Group>& groups) {
  std::vector<const schema::Group*> listed;
  for (const auto& [number, group] : groups) listed.push_back(&group);
  return listed;
}

int64_t count_computed_tokens(const schema::Group& group, const train::Loss& loss,
                              train::Participation least) {
  int64_t tokens = 0;
  for (const schema::Sample& sample : group.samples) {
    if (loss.participation(sample) >= least) tokens += std::ssize(sample.tokens);
  }
  return tokens > 0 ? std::ssize(group.prompt.tokens) + tokens : 0;
}

}  // namespace

ModelTrainer::ModelTrainer(DistributedModel& model, const model::Distribution& distribution,
                           const Json& loss, MakeLoss make_loss)
    : model_(&model), loss_(make_loss(loss)), balancer_(model.group().replicas()) {
  const Json settings = {{"model", model.name()},
                         {"options", model.group().placement().options},
                         {"distribution", distribution},
                         {"loss", loss}};
  const Json state =
      model.group().run_on_all("start_training", {settings}).get().front().value.body;
  is_exact_ = state.at("is_exact");
  is_starting_model_ = state.at("is_starting_model");
}

void ModelTrainer::send(const std::string& call, int64_t replica, const schema::Group& group,
                        int64_t number) {
  const Json arguments = {
      {"model", model_->name()}, {"group", send_group(group)}, {"number", number}};
  additions_.push_back(
      model_->group().run_on_replica(replica, call, {arguments}, {group.on_worker}));
}

void ModelTrainer::add(const schema::Group& group) {
  send("train",
       balancer_.assign(count_computed_tokens(group, *loss_, train::Participation::trained)), group,
       added_++);
}

bool ModelTrainer::needs_scores(const schema::Group& group) const {
  const train::OldFields fields = train::old_fields(model_->spec());
  const auto is_current = [&](const schema::Sample& sample) {
    return !(sample.*fields.inferred).empty() &&
           (model_->spec().scalar_head || is_starting_model_ ||
            sample.was_sampled_by(model_->version()));
  };
  const auto is_scored = [&](const schema::Sample& sample) {
    return !(sample.*fields.trained).empty();
  };
  return !is_exact_ && std::ranges::all_of(group.samples, is_current) &&
         std::ranges::none_of(group.samples, is_scored);
}

void ModelTrainer::score(std::span<schema::Group* const> groups, train::Participation least,
                         const CancelCheck& check) {
  schema::TokenBalancer balancer(model_->group().replicas());
  bool has_work = false;
  for (int64_t number = 0; number < std::ssize(groups); ++number) {
    const schema::Group& group = *groups[number];
    const int64_t tokens = count_computed_tokens(group, *loss_, least);
    if (tokens == 0 || !needs_scores(group)) continue;
    send("add_to_score", balancer.assign(tokens), group, number);
    has_work = true;
  }
  if (!has_work) return;
  await_additions(check);
  const Json arguments = {{"model", model_->name()}, {"least", least}};
  for (const control::Response& answer :
       await(model_->group().run_on_all("score_added", {arguments}), check))
    store_scores(answer.value.body, groups);
}

// A token that no worker has computed keeps the other call's number.
void ModelTrainer::store_scores(const Json& scores, std::span<schema::Group* const> groups) const {
  const auto [inferred, trained] = train::old_fields(model_->spec());
  for (const auto& [number, by_sample] : scores.get<NumberedScores>()) {
    for (std::size_t position = 0; position < by_sample.size(); ++position) {
      schema::Sample& sample = groups[number]->samples.at(position);
      const std::vector<float>& outputs = by_sample[position];
      if (!outputs.empty() && (sample.*trained).empty()) sample.*trained = sample.*inferred;
      for (std::size_t index = 0; index < outputs.size(); ++index) {
        if (!std::isnan(outputs[index])) (sample.*trained).at(index) = outputs[index];
      }
    }
  }
}

std::vector<schema::Metrics> ModelTrainer::update(std::span<ModelTrainer> trainers, int64_t step,
                                                  const CancelCheck& check) {
  std::vector<control::Future> futures;
  for (ModelTrainer& trainer : trainers) futures.push_back(trainer.reduce(check));
  std::vector<Json> arguments;
  for (std::size_t index = 0; index < trainers.size(); ++index) {
    arguments.push_back(trainers[index].gather_sums(futures[index], step, check));
  }
  if (check) check();
  for (std::size_t index = 0; index < trainers.size(); ++index) {
    futures[index] = trainers[index].model_->group().run_on_all("update", {arguments[index]});
  }
  std::vector<schema::Metrics> metrics;
  for (std::size_t index = 0; index < trainers.size(); ++index) {
    metrics.push_back(trainers[index].finish(futures[index], step));
  }
  return metrics;
}

std::vector<control::Response> ModelTrainer::await(control::Future future,
                                                   const CancelCheck& check) {
  std::vector<control::Response> answers = future.get(check);
  for (const control::Response& answer : answers) seconds_[answer.worker] += answer.seconds;
  return answers;
}

// Replicas wait here and not in a collective, where a long wait would count as a failure.
void ModelTrainer::await_additions(const CancelCheck& check) {
  for (const control::Future& addition : std::exchange(additions_, {})) await(addition, check);
}

control::Future ModelTrainer::reduce(const CancelCheck& check) {
  await_additions(check);
  added_ = 0;
  balancer_ = schema::TokenBalancer(model_->group().replicas());
  const Json arguments = {{"model", model_->name()}, {"with_scores", !scored_in_update_.empty()}};
  return model_->group().run_on_all("reduce", {arguments});
}

Json ModelTrainer::gather_sums(control::Future reduction, int64_t step, const CancelCheck& check) {
  sums_ = {};
  double squares = 0;
  for (const control::Response& answer : await(std::move(reduction), check)) {
    sums_.add(answer.value.body.at("sums").get<train::LossStats>());
    squares += answer.value.body.at("squares").get<double>();
    store_scores(answer.value.body.at("scores"), scored_in_update_);
  }
  scored_in_update_.clear();
  if (loss_->aggregation() == train::Aggregation::sum)
    sums_.denominator = std::min(sums_.denominator, 1.0);
  return {{"model", model_->name()},
          {"step", step},
          {"denominator", sums_.denominator},
          {"squares", squares}};
}

schema::Metrics ModelTrainer::finish(control::Future change, int64_t step) {
  const Json result = await(std::move(change), {}).front().value.body;
  model_->set_version(result.at("version"));
  is_starting_model_ = result.at("is_starting_model");
  const double norm = result.at("norm");
  schema::Metrics metrics = {{"loss", sums_.denominator > 0 ? sums_.loss / sums_.denominator : 0},
                             {"grad_norm", norm},
                             {"lr", model_->optimization().schedule.rate(step)},
                             {"skipped_updates", std::isfinite(norm) ? 0 : 1},
                             {"trained_tokens", static_cast<double>(sums_.fed_tokens)}};
  if (model_->group().placement().options.reuse_tokens > 0)
    metrics["reused_tokens"] = real(sums_.reused_tokens);
  if (!model_->spec().scalar_head) metrics["logprob_gap"] = sums_.log_prob_gap;
  if (const char* name = loss_->flag_metric()) {
    metrics[name] = static_cast<double>(sums_.true_flags) /
                    static_cast<double>(std::max<int64_t>(1, sums_.flags));
  }
  return metrics;
}

control::CommandHandlers trainer_handlers(WorkerState& host, MakeLoss make_loss) {
  const auto updates = std::make_shared<std::map<std::string, std::unique_ptr<Update>>>();
  const auto update_of = [&host, updates](const control::Command& request) -> Update& {
    if (host.model(request).is_offloaded(&model::Bucket::grads)) {
      throw std::logic_error("its training state is not in memory");
    }
    return *updates->at(request.arguments().at("model"));
  };
  control::CommandHandlers calls;
  calls["start_training"] = [&host, updates, make_loss](control::Command& request) {
    const auto& decoder = host.model(request).decoder;
    (*updates)[request.arguments().at("model")] =
        std::make_unique<Update>(*decoder, request.arguments(), make_loss);
    for (const model::Bucket& bucket : decoder->weights().buckets()) {
      if (model::Offloader::is_offloaded(bucket.grads)) continue;
      bucket.grads.zero_();  // a cancelled run may have left some
      bucket.own.grad.zero_();
    }
    request.respond(
        {{{"is_exact", decoder->kernels().is_exact()},
          {"is_starting_model", host.model(request).optimizer->has_starting_weights()}}});
  };
  calls["train"] = [&host, update_of](control::Command& request) {
    Update& update = update_of(request);
    update.accumulator.reuse(host.model(request).activation_cache);
    update.accumulator.set_is_starting_model(host.model(request).optimizer->has_starting_weights());
    const Json& arguments = request.arguments();
    schema::Group& group = update.trained[arguments.at("number").get<int64_t>()];
    group = receive_group(host, arguments.at("group"));
    update.accumulator.add(group);
  };
  calls["add_to_score"] = [&host, update_of](control::Command& request) {
    const Json& arguments = request.arguments();
    update_of(request).to_score[arguments.at("number").get<int64_t>()] =
        receive_group(host, arguments.at("group"));
  };
  calls["score_added"] = [update_of](control::Command& request) {
    Update& update = update_of(request);
    const train::TokenOutputs outputs =
        update.accumulator.score(list_groups(update.to_score), request.arguments().at("least"));
    request.respond({Json(list_scores(outputs, update.to_score))});
    update.to_score.clear();
  };
  calls["reduce"] = [&host, update_of](control::Command& request) {
    Update& update = update_of(request);
    const train::LossStats sums = update.accumulator.finish();
    const train::TokenOutputs outputs = update.accumulator.take_old_outputs();
    const bool with_scores = request.arguments().at("with_scores");
    request.respond(
        {{{"sums", sums},
          {"squares", host.model(request).optimizer->sum_squares()},
          {"scores", with_scores ? list_scores(outputs, update.trained) : NumberedScores()}}});
    update.trained.clear();
  };
  calls["update"] = [&host](control::Command& request) {
    const Json& arguments = request.arguments();
    host.model(request).activation_cache.reset();
    train::Optimizer& optimizer = *host.model(request).optimizer;
    const double norm = optimizer.update(arguments.at("step"), arguments.at("denominator"),
                                         arguments.at("squares"));
    request.respond({{{"norm", norm},
                      {"version", host.decoder(request).weights().version()},
                      {"is_starting_model", optimizer.has_starting_weights()}}});
  };
  return calls;
}

}  // namespace rollmesh::calls
