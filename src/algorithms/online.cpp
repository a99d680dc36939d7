#include "algorithms/online.h"

#include "algorithms/graph_builder.h"
#include "algorithms/metrics.h"
#include "algorithms/step_tasks.h"
#include "calls/scorer.h"
#include "calls/train_task.h"

namespace rollmesh::algorithms {
namespace {

namespace items = schema::items;

bool offloads(const calls::DistributedModel* model) {
  return model != nullptr && model->group().placement().options.offload;
}

bool offloads(const calls::WeightReplica* mirror) {
  return mirror != nullptr && mirror->options().offload;
}

// docs/internals/architecture.md draws the graph.
class OnlineRun {
 public:
  OnlineRun(const OnlineModels& models, const OnlineConfig& settings, const RunCallbacks& front)
      : models_(models),
        settings_(settings),
        chain_(front, settings.rows * (1 + settings.max_staleness + settings.resample)) {}

  void run(const OnStep& observe) {
    append_sampling();
    append_scoring();
    append_training();
    chain_.append_record([&](schema::StepRecord record, dataflow::Ports& ports) {
      const int64_t step = record.step;
      measure_samples(settings_, version_, record);
      // The policy was the reference itself, so any difference between their scores is rounding.
      if (was_starting_model_ && record.metrics.contains("kl")) record.metrics["kl"] = 0;
      version_ = models_.policy->version();
      was_starting_model_ = rounds_starting_model();
      observe(std::move(record));
      if (step + 1 == settings_.steps.end()) return;
      const bool keeps_copy = runs_ahead() && step % settings_.max_staleness != 0;
      ports.emit(keeps_copy ? items::train_permit : items::weights, {});
    });
    if (runs_ahead()) {
      close_loop_ahead();
    } else {
      close_loop();
    }
    chain_.run(models_.policy->group().pool());
  }

 private:
  struct Reading {
    std::string call;  // and the item of its edge to `scored`
    const calls::WeightReplica* mirror;
    std::vector<float> schema::Sample::* field;
  };

  [[nodiscard]] bool runs_ahead() const { return settings_.max_staleness > 0; }
  // With LoRA it is the policy's base, which stays.
  [[nodiscard]] bool has_own_reference() const {
    return models_.reference != nullptr && models_.policy->base() == nullptr;
  }

  void append_sampling() {
    chain_.append_generate(*models_.sampler, settings_.sampling, calls::MaskStorage::on_workers);
    if (!settings_.streams) chain_.append("hold", "", after_last_group([](Groups&) {}));
    chain_.append_reward();
    if (settings_.resample > 0) {
      chain_.append_collect();
      chain_.append("select", "",
                    select_groups(settings_.rows, settings_.resample, settings_.steps));
      chain_.connect({"select", "generate", items::weights, 1});
    }
    if (runs_ahead()) chain_.append("await leave", "", await_train_permit());
    if (models_.sampler->is_copy() && offloads(models_.sampler)) {
      chain_.append("release", "policy",
                    before_first_group([this] { models_.sampler->release(); }));
    }
  }

  // A group goes out to the rewards, the reference and the critic before any of them is waited for.
  void append_scoring() {
    std::vector<Reading> readings = {
        {"reference", models_.reference, &schema::Sample::reference_log_probs},
        {"values", models_.values, &schema::Sample::values}};
    std::erase_if(readings, [](const Reading& reading) { return reading.mirror == nullptr; });
    if (!readings.empty())
      chain_.append("prepare", "scorers", before_first_group([this] { prepare_scorers(); }));
    for (const Reading& reading : readings) append_reading(reading);
    if (settings_.resample == 0) chain_.append_collect();
    if (readings.empty()) return;
    chain_.append("scored", "scorers", dataflow::make_task([readings](dataflow::Ports& ports) {
                    auto group = ports.take<schema::Group>(items::group);
                    for (const Reading& reading : readings) {
                      auto scoring = ports.take<std::optional<calls::PendingScores>>(reading.call);
                      schema::Scores scores = scoring
                                                  ? scoring->get([&] { ports.check_cancelled(); })
                                                  : schema::Scores();
                      for (std::size_t index = 0; index < scores.size(); ++index)
                        group.samples[index].*reading.field = std::move(scores[index]);
                    }
                    ports.emit(items::group, std::move(group));
                  }));
    if (offloads(models_.reference) || offloads(models_.values)) {
      chain_.append("dismiss", "scorers", after_last_group([this](Groups&) { dismiss_scorers(); }));
    }
  }

  void append_reading(const Reading& reading) {
    calls::Scorer scorer(*reading.mirror, settings_.sampling.distribution);
    chain_.append(
        reading.call, reading.mirror->model().name(),
        dataflow::make_task([scorer = std::move(scorer),
                             call = reading.call](dataflow::Ports& ports) mutable {
          auto group = ports.take<schema::Group>(items::group);
          ports.emit(call, group.is_spare() ? std::nullopt : std::optional(scorer.submit(group)));
          ports.emit(items::group, std::move(group));
        }));
    chain_.connect({reading.call, "scored", reading.call, chain_.room()});
  }

  void prepare_scorers() const {
    if (has_own_reference()) models_.reference->model().restore();
    if (models_.reference != nullptr) models_.reference->sync();
    if (models_.critic == nullptr) return;
    models_.critic->restore();
    models_.values->sync();
  }

  void dismiss_scorers() const {
    if (has_own_reference()) models_.reference->model().offload();
    for (calls::WeightReplica* mirror : {models_.reference, models_.values}) {
      if (mirror != nullptr) mirror->release();
    }
  }

  void append_training() {
    std::unique_ptr<calls::TrainTask> train = make_train();
    train_ = train.get();
    was_starting_model_ = rounds_starting_model();
    // The sampler's rounding would count as divergence, and scaling could blow that up.
    const bool scores_first = settings_.estimator.kl > 0 && !train->first_trainer().is_exact();
    if (scores_first) {
      append_restore();
      chain_.append("old log-probs", "policy",
                    after_last_group([this](Groups& batch) { score_for_penalty(batch); }));
    }
    chain_.append("advantage", "", edit_groups([this](schema::Group& group) {
                    assign_advantages(settings_.estimator, group);
                  }));
    if (settings_.estimator.scale == AdvantageScale::batch)
      chain_.append("whiten", "", after_last_group(whiten));
    if (!scores_first) append_restore();
    chain_.append("train", "policy", std::move(train));
  }

  void append_restore() {
    if (!offloads(models_.policy)) return;
    chain_.append("restore", "policy", before_first_group([this] { models_.policy->restore(); }));
  }

  // Whether the policy is still the starting model, on kernels that round it otherwise than they do
  // the reference.
  [[nodiscard]] bool rounds_starting_model() const {
    return train_->first_trainer().is_starting_model() && !train_->first_trainer().is_exact();
  }

  void score_for_penalty(Groups& batch) {
    train_->score_batch(batch);
    if (!rounds_starting_model()) return;
    for (schema::Group& group : batch) {
      for (schema::Sample& sample : group.samples) {
        if (!group.is_spare()) sample.reference_log_probs = sample.policy_log_probs();
      }
    }
  }

  [[nodiscard]] std::unique_ptr<calls::TrainTask> make_train() const {
    const LossConfig& objective = settings_.objective;
    std::vector<calls::ModelTrainer> trainers;
    trainers.emplace_back(*models_.policy, settings_.sampling.distribution, describe(objective),
                          make_loss);
    if (models_.critic != nullptr) {
      const LossConfig value = {LossKind::value, objective.aggregation, objective.scale,
                                settings_.value_clip};
      trainers.emplace_back(*models_.critic, model::Distribution(), describe(value), make_loss);
    }
    return std::make_unique<calls::TrainTask>(std::move(trainers), settings_.updates);
  }

  // One credit goes round, which keeps every step on-policy.
  void close_loop() {
    std::string from = "record";
    const auto pass_to = [&](const std::string& to) {
      chain_.connect({from, to, items::weights, 1, from == "record" ? 1 : 0});
      from = to;
    };
    if (offloads(models_.policy) || offloads(models_.critic)) {
      chain_.add("offload", "policy", before_weights([this] {
                   models_.sampler->offload_source();
                   if (models_.critic != nullptr) models_.critic->offload();
                 }));
      pass_to("offload");
    }
    if (models_.sampler->is_copy()) {
      chain_.add("reshard", "policy", before_weights([this] { models_.sampler->sync(); }));
      pass_to("reshard");
    }
    pass_to("generate");
  }

  // With a staleness of k, the copy is refreshed after steps k, 2k and so on, once one more batch
  // has been sampled. In between, neither side waits for the other's weights. Which weights a batch
  // gets never depends on timing, nor on the step that this call begins with: the copy is as the
  // step before left it.
  void close_loop_ahead() {
    if (models_.sampler->version() == model::no_version) models_.sampler->sync();
    const int64_t done = settings_.steps.first - 1;
    // Whether the copy is refreshed between the first batch and the first update.
    const bool begins_due = done > 0 && done % settings_.max_staleness == 0;
    chain_.add("pace", "",
               dataflow::make_task([period = settings_.max_staleness, done,
                                    batches = done](dataflow::Ports& ports) mutable {
                 ports.drop(items::sampled);
                 const bool is_due =
                     batches > std::max<int64_t>(done, 1) && (batches - 1) % period == 0;
                 ++batches;
                 ports.emit(is_due ? items::sampled : items::weights, {});
               }));
    chain_.add("reshard", "policy", dataflow::make_task([this](dataflow::Ports& ports) {
                 models_.sampler->sync();
                 ports.drop(items::sampled);
                 ports.drop(items::weights);
                 ports.emit(items::weights, {});
                 ports.emit(items::train_permit, {});
               }));
    chain_.connect({"generate", "pace", items::sampled, 1, 1});
    chain_.connect({"pace", "generate", items::weights});
    chain_.connect({"pace", "reshard", items::sampled});
    chain_.connect({"record", "reshard", items::weights, 1, begins_due ? 1 : 0});
    chain_.connect({"record", "await leave", items::train_permit, 2, begins_due ? 0 : 1});
    chain_.connect({"reshard", "generate", items::weights});
    chain_.connect({"reshard", "await leave", items::train_permit});
  }

  const OnlineModels& models_;
  const OnlineConfig& settings_;
  GraphBuilder chain_;
  calls::TrainTask* train_ = nullptr;  // the chain owns it
  // At the start of the step that is training:
  int64_t version_ = models_.policy->version();
  bool was_starting_model_ = false;
};

}  // namespace

void run_online(const OnlineModels& models, const OnlineConfig& settings, const RunCallbacks& front,
                const OnStep& observe) {
  const bool needs_reference = settings.objective.kl > 0 || settings.estimator.kl > 0;
  const bool needs_critic = settings.estimator.baseline == Baseline::critic;
  if (needs_reference != (models.reference != nullptr) ||
      needs_critic != (models.critic != nullptr)) {
    throw std::invalid_argument("the models are not those that the settings need");
  }
  OnlineRun(models, settings, front).run(observe);
}

}  // namespace rollmesh::algorithms
