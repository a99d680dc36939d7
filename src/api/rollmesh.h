#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

// Rollmesh's whole public C++ interface. It runs on the CPU, and its workers are threads.
// Wrong input and failures throw std::runtime_error.
namespace rollmesh {

using Tokens = std::vector<std::int32_t>;
using PerToken = std::vector<std::vector<float>>;  // indexed by sample, then by completion token

// The workers that training or generation runs on: tp * pp consecutive ranks from `first_worker`.
// tp and pp are the tensor-parallel and pipeline-parallel sizes.
struct Mesh {
  int first_worker = 0;
  int tp = 1;
  int pp = 1;
};

struct Settings {
  std::int64_t seed = 0;
  std::int64_t max_prompt_tokens = 512;
  std::int64_t max_new_tokens = 256;
  float temperature = 1;
  double learning_rate = 1e-6;  // AdamW's learning rate, which is constant
  double weight_decay = 0;
  double max_grad_norm = 1;    // 0 disables gradient clipping
  std::int64_t lora_rank = 0;  // 0 trains all weights
  double lora_alpha = 32;
  bool bfloat16 = false;
  Mesh train;
  Mesh generate;
};

struct Sample {
  Tokens prompt;
  Tokens completion;
  std::vector<float> log_probs;  // from `Policy::sample`; empty for a completion of your own
  double advantage = 0;          // set it before training with `Loss::clipped`
};

enum class Loss {
  clipped,     // the clipped ratio loss of GRPO and PPO, on sampled completions
  likelihood,  // cross-entropy
};

// A custom loss. It takes the completion tokens' log-probabilities, and returns the gradient of the
// loss with respect to each of them.
using LossGradient = std::function<PerToken(const PerToken& log_probs)>;

using Metrics = std::map<std::string, double>;

// A language model with its optimiser, which can be sampled from, trained and saved.
class __attribute__((visibility("default"))) Policy {
 public:
  // Loads a model folder that transformers 5 or Rollmesh has saved.
  explicit Policy(const std::filesystem::path& folder, const Settings& settings = {});
  Policy(const Policy&) = delete;
  Policy& operator=(const Policy&) = delete;
  ~Policy();

  // Samples `count` completions for each prompt, and returns them in the order of the prompts.
  std::vector<Sample> sample(const std::vector<Tokens>& prompts, int count);
  // Returns the completion tokens' log-probabilities under the current weights, at
  // `Settings::temperature`.
  PerToken score(const std::vector<Sample>& samples);
  // Runs one optimiser step. Consecutive samples with the same prompt share its forward pass.
  Metrics train(const std::vector<Sample>& samples, Loss loss);
  Metrics train(const std::vector<Sample>& samples, const LossGradient& loss);
  // Saves a model that `from_pretrained` can load, with any LoRA adapters merged. The folder must
  // not exist yet.
  void save(const std::filesystem::path& folder) const;

 private:
  class Engine;
  std::unique_ptr<Engine> engine_;
};

}  // namespace rollmesh
