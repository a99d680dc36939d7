#include "algorithms/online.h"

#include "algorithms/metrics.h"
#include "algorithms/node_tasks.h"

namespace rollmesh::algorithms {
namespace {

namespace call_names = schema::call_names;

schema::GraphSettings make_graph_settings(const OnlineModels& models, const OnlineConfig& config) {
  return {.kind = schema::GraphKind::online,
          .has_reference = config.loss.kl > 0 || config.advantage.kl > 0,
          .has_critic = config.advantage.baseline == Baseline::critic,
          .has_lora =
              models.reference != nullptr && &models.reference->model() == models.policy->base(),
          .has_turns = config.sampling.has_turns,
          .kl_in_reward = config.advantage.kl > 0,
          .whitens = config.advantage.scales_over_batch(),
          .streams = config.streams,
          .max_staleness = config.max_staleness,
          .resample = config.resample,
          .has_teacher = config.loss.distillation > 0,
          .steps = config.steps,
          .rows = config.rows,
          .samples = config.sampling.samples};
}

std::unique_ptr<calls::TrainTask> make_train_task(const OnlineModels& models,
                                                  const OnlineConfig& config) {
  std::vector<calls::ModelTrainer> trainers;
  trainers.emplace_back(*models.policy, config.sampling.distribution, describe(config.loss),
                        make_loss, models.teacher ? models.teacher->head : nullptr);
  if (models.critic != nullptr) {
    // `value_clip` goes into `clip_low`, which the value loss reads as its clip range.
    const LossConfig value_loss = {.kind = LossKind::value,
                                   .aggregation = config.loss.aggregation,
                                   .scale = config.loss.scale,
                                   .clip_low = config.value_clip,
                                   .balancing = config.loss.balancing,
                                   .masks_cut_off = config.loss.masks_cut_off};
    trainers.emplace_back(*models.critic, model::Distribution(), describe(value_loss), make_loss);
  }
  return std::make_unique<calls::TrainTask>(std::move(trainers), config.updates);
}

// Sampling masks can stay on the devices if every call that reads them has its head on the workers
// that sampled them, and has finished with them before the next step is sampled. With several
// replicas, a group may be trained on any of them.
calls::MaskStorage choose_mask_storage(const OnlineModels& models, const OnlineConfig& config) {
  const schema::DeviceMesh& sampler = models.sampler->group().placement().mesh;
  const auto is_colocated = [&](const control::WorkerGroup& reader) {
    const schema::DeviceMesh& mesh = reader.placement().mesh;
    return mesh.ranks == sampler.ranks && mesh.shape == sampler.shape;
  };
  const bool stay = config.max_staleness == 0 && sampler.shape.dp == 1 &&
                    is_colocated(models.policy->group()) &&
                    (models.reference == nullptr || is_colocated(models.reference->group()));
  return stay ? calls::MaskStorage::on_devices : calls::MaskStorage::on_workers;
}

RunResources make_resources(const OnlineModels& models, const OnlineConfig& config) {
  RunResources resources = {.models = {{call_names::train, models.policy}},
                            .replicas = {{call_names::generate, models.sampler}},
                            .sampling = config.sampling,
                            .mask_storage = choose_mask_storage(models, config),
                            .advantage = config.advantage,
                            .train_task = make_train_task(models, config)};
  if (models.reference != nullptr) {
    resources.models[call_names::reference] = &models.reference->model();
    resources.replicas[call_names::reference] = models.reference;
  }
  if (models.teacher) {
    resources.models[call_names::teacher] = &models.teacher->body->model();
    resources.replicas[call_names::teacher] = models.teacher->body;
  }
  if (models.critic != nullptr) {
    resources.models[call_names::train_critic] = models.critic;
    resources.replicas[call_names::values] = models.values;
  }
  return resources;
}

schema::PlanFacts read_plan_facts(const RunResources& resources) {
  schema::PlanFacts facts;
  for (const auto& [call, model] : resources.models)
    facts[call] = {.offloads = model->group().placement().options.offload};
  // A call that reads a replica has a placement of its own, which replaces its model's.
  for (const auto& [call, replica] : resources.replicas) {
    facts[call] = {.offloads = replica->options().offload, .reads_copy = replica->is_copy()};
  }
  facts[call_names::train].is_exact = resources.train_task->first_trainer().is_exact();
  return facts;
}

}  // namespace

void run_online(const OnlineModels& models, const OnlineConfig& config,
                const RunCallbacks& callbacks, const OnStep& on_step) {
  schema::GraphSettings settings = make_graph_settings(models, config);
  // Agents run ahead of training by starting early, and their sampler gets every update.
  if (callbacks.receive_group) settings.max_staleness = 0;
  if (settings.has_reference != (models.reference != nullptr) ||
      settings.has_teacher != models.teacher.has_value() ||
      settings.has_critic != (models.critic != nullptr)) {
    throw std::invalid_argument("the models are not those that the settings need");
  }
  RunResources resources = make_resources(models, config);
  const calls::TrainTask& train_task = *resources.train_task;
  // `version` and `kl_is_rounding` describe the policy as it was at the start of the step that is
  // now training.
  int64_t version = models.policy->version();
  bool kl_is_rounding = differs_only_by_rounding(train_task);
  resources.on_step = [&](schema::StepRecord record) {
    add_sample_metrics(config, version, record);
    if (kl_is_rounding && record.metrics.contains("kl")) record.metrics["kl"] = 0;
    version = models.policy->version();
    kl_is_rounding = differs_only_by_rounding(train_task);
    on_step(std::move(record));
  };
  // With stale sampling, the first batch is sampled before the graph's first weight sync.
  if (settings.max_staleness > 0 && models.sampler->version() == model::no_version)
    models.sampler->sync();
  const schema::PlanFacts facts = read_plan_facts(resources);
  run_graph(settings, facts, std::move(resources), callbacks, models.policy->group().pool());
}

}  // namespace rollmesh::algorithms
