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

namespace rollmesh {
namespace {

using algorithms::LossKind;
namespace primitives = algorithms::primitives;

// A call may bring any number of samples. These only bound the KV cache and the micro-batches.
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

planner::PinnedSettings pin(const Mesh& mesh) {
  std::vector<int64_t> workers(int64_t{mesh.tp} * mesh.pp);
  std::iota(workers.begin(), workers.end(), mesh.first_worker);
  return {workers, mesh.tp, mesh.pp};
}

control::ThreadWorkers::Serve serve_one_of(int64_t workers) {
  const int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / workers;
  return [bytes](control::Worker& worker) {
    const auto open = [bytes](const std::string&) {
      return calls::LocalDevice{.free_bytes = bytes};
    };
    algorithms::run_worker(worker, {.open_device = open});
  };
}

}  // namespace

class Policy::Engine {
 public:
  Engine(const std::filesystem::path& folder, const Settings& settings)
      : settings_(settings),
        folder_(folder),
        threads_(count_workers(settings), serve_one_of(count_workers(settings))) {
    const schema::ModelSpec& plain = folder_.model();
    require(
        settings.temperature > 0 && settings.max_prompt_tokens > 0 && settings.max_new_tokens > 0,
        "temperature, max_prompt_tokens and max_new_tokens must be above 0.");
    require(settings.max_new_tokens < plain.max_positions(),
            "max_new_tokens leaves the model no position for a prompt. Lower it.");
    settings_.max_prompt_tokens =
        std::min(settings.max_prompt_tokens, plain.max_positions() - settings.max_new_tokens);
    const schema::ModelSpec model =
        settings.lora_rank > 0 ? schema::with_lora(plain, settings.lora_rank, settings.lora_alpha)
                               : plain;
    const schema::Plan plan = fit(model);
    const schema::Placement& placement = plan.calls.at("train");
    model::StateDict weights = folder_.weights();
    if (settings.lora_rank > 0) {
      base_ = std::make_unique<calls::DistributedModel>(threads_.pool(), "base", plain, placement,
                                                        settings.bfloat16, false);
      base_->load(weights, 0);
      weights = model::init_adapters(model, weights, settings.seed);
    }
    policy_ = std::make_unique<calls::DistributedModel>(threads_.pool(), "policy", model, placement,
                                                        settings.bfloat16, true, base_.get());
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
      check(prompt, settings_.max_prompt_tokens, "prompt");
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
    metrics.erase("logprob_gap");  // these samples do not say which weights drew them
    return metrics;
  }

  void save(const std::filesystem::path& target) const {
    const model::StateDict own = policy_->weights();
    folder_.save_with(base_ ? model::merge_adapters(policy_->spec(), folder_.weights(), own) : own,
                      target);
  }

  [[nodiscard]] std::vector<schema::Group> group(const std::vector<Sample>& samples) const {
    std::vector<schema::Group> groups;
    for (const auto& [prompt, completion, log_probs, advantage] : samples) {
      check(prompt, settings_.max_prompt_tokens, "prompt");
      check(completion, settings_.max_new_tokens, "completion");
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

  schema::Plan fit(const schema::ModelSpec& model) {
    const calls::DeviceCapabilities devices =
        calls::open_devices(control::WorkerGroup(threads_.pool()), "cpu", "auto");
    const planner::Workload workload = {planned_rows,
                                        planned_samples,
                                        settings_.max_prompt_tokens,
                                        settings_.max_new_tokens,
                                        real(settings_.max_prompt_tokens),
                                        real(settings_.max_new_tokens),
                                        settings_.bfloat16,
                                        2};
    // The meshes are pinned, so the rates only rank ways to save memory. They are a common core's.
    planner::DeviceSpec device = {
        devices.free_bytes, devices.efficient_tokens, devices.is_fused, 1e11, 1e10, 1e9, 1e9, 1e9};
    device.is_exact = devices.is_exact;
    return planner::find_plan({{{"train", planner::CallKind::train, model, pin(settings_.train)},
                                {"generate", planner::CallKind::generate, model,
                                 pin(settings_.generate), "train"}},
                               workload,
                               {{device, 1, threads_.pool().size()}}})
        .plan;
  }

  void check(const Tokens& tokens, int64_t limit, const char* what) const {
    if (tokens.empty() || std::ssize(tokens) > limit) {
      throw InputError(concat("a ", what, " has ", tokens.size(),
                              " tokens, but the settings allow 1 to ", limit, "."));
    }
    const auto [least, most] = std::ranges::minmax(tokens);
    if (least < 0 || most >= folder_.model().vocabulary()) {
      throw InputError(concat("a ", what, " has an id outside the model's ",
                              folder_.model().vocabulary(), ". Use its own tokenizer."));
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
    for (schema::Sample& drawn : group.samples)
      samples.push_back({group.prompt.tokens, std::move(drawn.tokens), std::move(drawn.log_probs)});
  }
  return samples;
}

PerToken Policy::score(const std::vector<Sample>& samples) {
  PerToken all;
  for (schema::Scores& scores : engine_->score(engine_->group(samples)))
    std::ranges::move(scores, std::back_inserter(all));
  return all;
}

Metrics Policy::train(const std::vector<Sample>& samples, Loss loss) {
  const auto is_given = [](const Sample& sample) { return sample.log_probs.empty(); };
  require(loss != Loss::clipped || std::ranges::none_of(samples, is_given),
          "Loss::clipped needs samples from `sample`.");
  return engine_->train(engine_->group(samples),
                        loss == Loss::clipped ? LossKind::clipped : LossKind::likelihood);
}

Metrics Policy::train(const std::vector<Sample>& samples, const Slopes& loss) {
  const PerToken slopes = loss(score(samples));
  const auto fits = [](const std::vector<float>& own, const Sample& sample) {
    return own.size() == sample.completion.size();
  };
  require(std::ranges::equal(slopes, samples, fits),
          "a loss must return a slope for each log-probability.");
  std::vector<schema::Group> groups = engine_->group(samples);
  auto own = slopes.begin();
  for (schema::Group& group : groups) {
    for (schema::Sample& sample : group.samples) {
      sample.advantage = 0;
      std::ranges::transform(*own++, std::back_inserter(sample.advantages), std::negate{});
    }
  }
  Metrics metrics = engine_->train(groups, LossKind::weighted);
  metrics.erase("loss");  // only its slopes are known
  return metrics;
}

void Policy::save(const std::filesystem::path& folder) const { engine_->save(folder); }

}  // namespace rollmesh
