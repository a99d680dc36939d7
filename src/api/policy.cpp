#include <unistd.h>

#include <numeric>

#include "algorithms/primitives.h"
#include "algorithms/run_worker.h"
#include "api/model_folder.h"
#include "api/rollmesh.h"
#include "calls/devices.h"
#include "control/thread_workers.h"
#include "model/weights/derived_weights.h"
#include "planner/find_plan.h"
#include "schema/model/family.h"

namespace rollmesh {
namespace {

using algorithms::LossKind;
namespace primitives = algorithms::primitives;

// The batch size that the planner assumes. It only sizes the KV cache and the micro-batches, so a
// caller may still pass any number of samples.
constexpr int64_t planned_rows = 16;
constexpr int64_t planned_samples = 8;
constexpr int max_workers = 256;

void require(bool condition, const char* remedy) {
  if (!condition) throw InputError(remedy);
}

int64_t count_workers(const Settings& settings) {
  int64_t workers = 0;
  for (const auto& [first, tp, pp] : {settings.train, settings.generate}) {
    workers = std::max(workers, first + (int64_t{tp} * pp));
    require(first >= 0 && tp > 0 && pp > 0 && workers <= max_workers,
            "a mesh needs a tp and a pp from 1, and workers from 0 to 255.");
  }
  return workers;
}

planner::PinnedSettings pin_mesh(const Mesh& mesh) {
  std::vector<int64_t> workers(int64_t{mesh.tp} * mesh.pp);
  std::iota(workers.begin(), workers.end(), mesh.first_worker);
  return {workers, mesh.tp, mesh.pp};
}

// Returns the main function of a worker thread, which gets an equal share of the machine's memory.
control::ThreadWorkers::Serve make_worker_main(int64_t workers) {
  const int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / workers;
  return [bytes](control::Worker& worker) {
    const auto open = [bytes](const std::string&) {
      return calls::LocalDevice{.free_bytes = bytes};
    };
    algorithms::run_worker(worker, {.open_device = open});
  };
}

}  // namespace

// Owns the worker threads and the models behind a `Policy`.
class Policy::Engine {
 public:
  Engine(const std::filesystem::path& folder, const Settings& settings)
      : settings_(settings),
        folder_(folder),
        threads_(count_workers(settings), make_worker_main(count_workers(settings))) {
    const int64_t positions = folder_.spec().max_positions();
    require(
        settings.temperature > 0 && settings.max_prompt_tokens > 0 && settings.max_new_tokens > 0,
        "temperature, max_prompt_tokens and max_new_tokens must be above 0.");
    require(settings.max_new_tokens < positions,
            "max_new_tokens leaves the model no position for a prompt. Lower it.");
    settings_.max_prompt_tokens =
        std::min(settings.max_prompt_tokens, positions - settings.max_new_tokens);
    const schema::ModelSpec base_spec = schema::with_sequence_limit(
        folder_.spec(), settings_.max_prompt_tokens + settings.max_new_tokens - 1);
    const schema::ModelSpec model =
        settings.lora_rank > 0
            ? schema::with_lora(base_spec, settings.lora_rank, settings.lora_alpha)
            : base_spec;
    const schema::Plan plan = make_plan(model);
    const schema::Placement& placement = plan.calls.at("train");
    model::StateDict weights = folder_.weights();
    if (settings.lora_rank > 0) {
      base_ = std::make_unique<calls::DistributedModel>(
          threads_.pool(), "base", base_spec, placement, settings.bfloat16, /*trainable=*/false);
      base_->load(weights, 0);
      weights = model::init_adapters(model, weights, settings.seed);
    }
    policy_ = std::make_unique<calls::DistributedModel>(threads_.pool(), "policy", model, placement,
                                                        settings.bfloat16, /*trainable=*/true,
                                                        base_.get());
    policy_->load(weights, 0);
    policy_->add_optimizer({.schedule = {.peak = settings.learning_rate},
                            .weight_decay = settings.weight_decay,
                            .max_grad_norm = settings.max_grad_norm});
    sampler_ =
        std::make_unique<calls::WeightReplica>(*policy_, "generate", plan.calls.at("generate"));
  }

  std::vector<schema::Group> sample(const std::vector<Tokens>& prompts, int count) {
    require(count > 0, "sample needs a count above 0.");
    schema::Batch batch = {.step = ++batches_};
    for (const Tokens& prompt : prompts) {
      check_tokens(prompt, settings_.max_prompt_tokens, "prompt");
      batch.groups.push_back({.prompt = {std::ssize(batch.groups), prompt}});
    }
    return primitives::sample(
        *sampler_,
        {settings_.seed, count, settings_.max_new_tokens, distribution(), folder_.end_ids()},
        std::move(batch), {});
  }

  std::vector<schema::Scores> score(const std::vector<schema::Group>& groups) {
    return primitives::score(*sampler_, distribution(), groups, {});
  }

  Metrics train(const std::vector<schema::Group>& groups, LossKind kind) {
    sampler_->release();
    Metrics metrics = primitives::train(
        *policy_, kind == LossKind::likelihood ? model::Distribution() : distribution(), {kind},
        groups, ++steps_, {});
    metrics.erase("logprob_gap");  // a `Sample` does not record its weights' version
    return metrics;
  }

  void save(const std::filesystem::path& target) const {
    const model::StateDict trained = policy_->weights();
    folder_.save_with(
        base_ ? model::merge_adapters(policy_->spec(), folder_.weights(), trained) : trained,
        policy_->group(), target);
  }

  // Validates the samples, and puts consecutive samples with the same prompt into one group.
  [[nodiscard]] std::vector<schema::Group> make_groups(const std::vector<Sample>& samples) const {
    std::vector<schema::Group> groups;
    for (const auto& [prompt, completion, log_probs, advantage] : samples) {
      check_tokens(prompt, settings_.max_prompt_tokens, "prompt");
      check_tokens(completion, settings_.max_new_tokens, "completion");
      require(log_probs.empty() || log_probs.size() == completion.size(),
              "a sample needs a log-probability per completion token, or none.");
      if (groups.empty() || groups.back().prompt.tokens != prompt)
        groups.push_back({.prompt = {0, prompt}});
      groups.back().samples.push_back({.tokens = completion,
                                       .mask = std::vector(completion.size(), true),
                                       .log_probs = log_probs,
                                       .reward = 0,
                                       .advantage = advantage});
    }
    return groups;
  }

 private:
  [[nodiscard]] model::Distribution distribution() const { return {settings_.temperature}; }

  schema::Plan make_plan(const schema::ModelSpec& model) {
    const calls::DeviceCapabilities devices =
        calls::open_devices(control::WorkerGroup(threads_.pool()), "cpu", "auto");
    const planner::Workload workload = {planned_rows,
                                        planned_samples,
                                        settings_.max_prompt_tokens,
                                        settings_.max_new_tokens,
                                        real(settings_.max_prompt_tokens),
                                        real(settings_.max_new_tokens),
                                        settings_.bfloat16,
                                        /*optimizer_moments=*/2};
    // The five rates are FLOP/s and the bandwidths of memory, link, network and host link, for a
    // typical CPU core. The meshes are pinned, so the planner uses the rates only to rank the ways
    // of saving memory, and rough values will do.
    planner::DeviceSpec device = {
        devices.free_bytes, devices.efficient_tokens, devices.is_fused, 1e11, 1e10, 1e9, 1e9, 1e9};
    device.is_exact = devices.is_exact;
    return planner::find_plan(
               {{{"train", planner::CallKind::train, model, pin_mesh(settings_.train)},
                 {"generate", planner::CallKind::generate, model, pin_mesh(settings_.generate),
                  "train"}},
                workload,
                {{device, 1, threads_.pool().size()}}})
        .plan;
  }

  void check_tokens(const Tokens& tokens, int64_t limit, const char* what) const {
    if (tokens.empty() || std::ssize(tokens) > limit) {
      throw InputError(concat("a ", what, " has ", tokens.size(),
                              " tokens, but the settings allow 1 to ", limit, "."));
    }
    const auto [min_id, max_id] = std::ranges::minmax(tokens);
    if (min_id < 0 || max_id >= folder_.spec().vocabulary()) {
      throw InputError(concat("a ", what, " has an id outside the model's ",
                              folder_.spec().vocabulary(), ". Use its own tokenizer."));
    }
  }

  Settings settings_;
  api::ModelFolder folder_;
  control::ThreadWorkers threads_;
  std::unique_ptr<calls::DistributedModel> base_;
  std::unique_ptr<calls::DistributedModel> policy_;
  std::unique_ptr<calls::WeightReplica> sampler_;
  int64_t batches_ = 0;
  int64_t steps_ = 0;
};

Policy::Policy(const std::filesystem::path& folder, const Settings& settings)
    : engine_(std::make_unique<Engine>(folder, settings)) {}

Policy::~Policy() = default;

std::vector<Sample> Policy::sample(const std::vector<Tokens>& prompts, int count) {
  std::vector<Sample> samples;
  for (schema::Group& group : engine_->sample(prompts, count)) {
    for (schema::Sample& sampled : group.samples)
      samples.push_back(
          {group.prompt.tokens, std::move(sampled.tokens), std::move(sampled.log_probs)});
  }
  return samples;
}

PerToken Policy::score(const std::vector<Sample>& samples) {
  PerToken all;
  for (schema::Scores& scores : engine_->score(engine_->make_groups(samples)))
    std::ranges::move(scores, std::back_inserter(all));
  return all;
}

Metrics Policy::train(const std::vector<Sample>& samples, Loss loss) {
  const auto lacks_log_probs = [](const Sample& sample) { return sample.log_probs.empty(); };
  require(loss != Loss::clipped || std::ranges::none_of(samples, lacks_log_probs),
          "Loss::clipped needs samples from `sample`.");
  return engine_->train(engine_->make_groups(samples),
                        loss == Loss::clipped ? LossKind::clipped : LossKind::likelihood);
}

Metrics Policy::train(const std::vector<Sample>& samples, const LossGradient& loss) {
  const PerToken grads = loss(score(samples));
  const auto fits = [](const std::vector<float>& sample_grads, const Sample& sample) {
    return sample_grads.size() == sample.completion.size();
  };
  require(std::ranges::equal(grads, samples, fits),
          "a loss must return a slope for each log-probability.");
  // The weighted loss is -advantage * log_prob for each token, so an advantage of -grad gives it
  // the custom loss's gradient.
  std::vector<schema::Group> groups = engine_->make_groups(samples);
  auto sample_grads = grads.begin();
  for (schema::Group& group : groups) {
    for (schema::Sample& sample : group.samples) {
      sample.advantage = 0;
      std::ranges::transform(*sample_grads++, std::back_inserter(sample.advantages), std::negate{});
    }
  }
  Metrics metrics = engine_->train(groups, LossKind::weighted);
  metrics.erase("loss");  // a custom loss gives only its gradient, not its value
  return metrics;
}

void Policy::save(const std::filesystem::path& folder) const { engine_->save(folder); }

}  // namespace rollmesh
