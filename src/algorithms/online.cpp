#include "algorithms/online.h"

#include "algorithms/chain.h"
#include "algorithms/gates.h"
#include "algorithms/metrics.h"
#include "calls/scorer.h"
#include "calls/train.h"

namespace rollmesh::algorithms {
namespace {

namespace items = spec::items;

bool offloads(const calls::HostedModel* model) {
  return model != nullptr && model->group().placement().layout.offload;
}

bool offloads(const calls::Mirror* mirror) { return mirror != nullptr && mirror->layout().offload; }

// docs/architecture.md draws the graph.
class OnlineRun {
 public:
  OnlineRun(const OnlineModels& models, const Online& settings, const Front& front)
      : models_(models),
        settings_(settings),
        chain_(front, settings.rows * (1 + settings.max_staleness + settings.resample)) {}

  void run(const Observe& observe) {
    append_sampling();
    append_scoring();
    append_training();
    chain_.append_record([&](spec::Record record, flow::Ports& ports) {
      const int64_t step = record.step;
      measure_samples(settings_, version_, record);
      version_ = models_.policy->version();
      observe(std::move(record));
      if (step + 1 == settings_.steps.end()) return;
      const bool keeps_copy =
          runs_ahead() && (step + 1 - settings_.steps.first) % settings_.max_staleness != 0;
      ports.emit(keeps_copy ? items::leave : items::weights, {});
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
    const calls::Mirror* mirror;
    std::vector<float> spec::Sample::* field;
  };

  [[nodiscard]] bool runs_ahead() const { return settings_.max_staleness > 0; }
  // With LoRA it is the policy's base, which stays.
  [[nodiscard]] bool has_own_reference() const {
    return models_.reference != nullptr && models_.policy->base() == nullptr;
  }

  void append_sampling() {
    chain_.append_generate(*models_.sampler, settings_.sampling, calls::Keep::on_workers);
    if (!settings_.streams) chain_.append("hold", "", after_last_group([](Groups&) {}));
    chain_.append_reward();
    if (settings_.resample > 0) {
      chain_.append_collect();
      chain_.append("select", "",
                    select_groups(settings_.rows, settings_.resample, settings_.steps));
      chain_.connect({"select", "generate", items::weights, 1});
    }
    if (runs_ahead()) chain_.append("await leave", "", await_leave());
    if (models_.sampler->is_copy() && offloads(models_.sampler)) {
      chain_.append("release", "policy",
                    before_first_group([this] { models_.sampler->release(); }));
    }
  }

  // A group goes out to the rewards, the reference and the critic before any of them is waited for.
  void append_scoring() {
    std::vector<Reading> readings = {
        {"reference", models_.reference, &spec::Sample::reference_log_probs},
        {"values", models_.values, &spec::Sample::values}};
    std::erase_if(readings, [](const Reading& reading) { return reading.mirror == nullptr; });
    if (!readings.empty())
      chain_.append("prepare", "scorers", before_first_group([this] { prepare_scorers(); }));
    for (const Reading& reading : readings) append_reading(reading);
    if (settings_.resample == 0) chain_.append_collect();
    if (readings.empty()) return;
    chain_.append("scored", "scorers", flow::make_task([readings](flow::Ports& ports) {
                    auto group = ports.take<spec::Group>(items::group);
                    for (const Reading& reading : readings) {
                      auto scoring = ports.take<std::optional<calls::Scoring>>(reading.call);
                      spec::Scores scores =
                          scoring ? scoring->get([&] { ports.check_cancelled(); }) : spec::Scores();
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
        flow::make_task([scorer = std::move(scorer),
                         call = reading.call](flow::Ports& ports) mutable {
          auto group = ports.take<spec::Group>(items::group);
          ports.emit(call, group.is_spare() ? std::nullopt : std::optional(scorer.submit(group)));
          ports.emit(items::group, std::move(group));
        }));
    chain_.connect({reading.call, "scored", reading.call, chain_.room()});
  }

  void prepare_scorers() const {
    if (has_own_reference()) models_.reference->model().restore();
    if (models_.reference != nullptr) models_.reference->refresh();
    if (models_.critic == nullptr) return;
    models_.critic->restore();
    models_.values->refresh();
  }

  void dismiss_scorers() const {
    if (has_own_reference()) models_.reference->model().offload();
    for (calls::Mirror* mirror : {models_.reference, models_.values}) {
      if (mirror != nullptr) mirror->release();
    }
  }

  void append_training() {
    chain_.append("advantage", "", edit_groups([this](spec::Group& group) {
                    assign_advantages(settings_.estimator, group);
                  }));
    if (settings_.estimator.scale == Scale::batch)
      chain_.append("whiten", "", after_last_group(whiten));
    if (offloads(models_.policy)) {
      chain_.append("restore", "policy", before_first_group([this] { models_.policy->restore(); }));
    }
    const Objective& objective = settings_.objective;
    std::vector<calls::Trainer> trainers;
    trainers.emplace_back(*models_.policy, settings_.sampling.distribution, describe(objective),
                          make_loss);
    if (models_.critic != nullptr) {
      const Objective value = {LossKind::value, objective.aggregation, objective.scale,
                               settings_.value_clip};
      trainers.emplace_back(*models_.critic, model::Distribution(), describe(value), make_loss);
    }
    chain_.append("train", "policy",
                  std::make_unique<calls::Train>(std::move(trainers), settings_.updates));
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
                   models_.sampler->make_room();
                   if (models_.critic != nullptr) models_.critic->offload();
                 }));
      pass_to("offload");
    }
    if (models_.sampler->is_copy()) {
      chain_.add("reshard", "policy", before_weights([this] { models_.sampler->refresh(); }));
      pass_to("reshard");
    }
    pass_to("generate");
  }

  // With a staleness of k, the copy is refreshed after steps k, 2k and so on, once one more batch
  // has been sampled. In between, neither side waits for the other's weights. Which weights a batch
  // gets never depends on timing.
  void close_loop_ahead() {
    models_.sampler->refresh();
    chain_.add("pace", "",
               flow::make_task([period = settings_.max_staleness,
                                batches = int64_t{0}](flow::Ports& ports) mutable {
                 ports.drop(items::sampled);
                 const bool is_due = batches > 1 && (batches - 1) % period == 0;
                 ++batches;
                 ports.emit(is_due ? items::sampled : items::weights, {});
               }));
    chain_.add("reshard", "policy", flow::make_task([this](flow::Ports& ports) {
                 models_.sampler->refresh();
                 ports.drop(items::sampled);
                 ports.drop(items::weights);
                 ports.emit(items::weights, {});
                 ports.emit(items::leave, {});
               }));
    chain_.connect({"generate", "pace", items::sampled, 1, 1});
    chain_.connect({"pace", "generate", items::weights});
    chain_.connect({"pace", "reshard", items::sampled});
    chain_.connect({"record", "reshard", items::weights});
    chain_.connect({"record", "await leave", items::leave, 2, 1});
    chain_.connect({"reshard", "generate", items::weights});
    chain_.connect({"reshard", "await leave", items::leave});
  }

  const OnlineModels& models_;
  const Online& settings_;
  Chain chain_;
  int64_t version_ = models_.policy->version();  // at the start of the step that is training
};

}  // namespace

void run_online(const OnlineModels& models, const Online& settings, const Front& front,
                const Observe& observe) {
  const bool needs_reference = settings.objective.kl > 0 || settings.estimator.kl > 0;
  const bool needs_critic = settings.estimator.baseline == Baseline::critic;
  if (needs_reference != (models.reference != nullptr) ||
      needs_critic != (models.critic != nullptr)) {
    throw std::invalid_argument("the models are not those that the settings need");
  }
  OnlineRun(models, settings, front).run(observe);
}

}  // namespace rollmesh::algorithms
