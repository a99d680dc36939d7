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
using PerToken = std::vector<std::vector<float>>;  // for each sample, a number per completion token

// A call's workers: tp * pp ranks, from `first_worker` on.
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
  double learning_rate = 1e-6;  // of AdamW
  double weight_decay = 0;
  double max_grad_norm = 1;    // 0 is off
  std::int64_t lora_rank = 0;  // 0 trains all weights
  double lora_alpha = 32;
  bool bfloat16 = false;
  Mesh train;
  Mesh generate;
};

struct Sample {
  Tokens prompt;
  Tokens completion;
  std::vector<float> log_probs;  // the sampler's; empty for a completion that was given
  double advantage = 0;
};

enum class Loss {
  clipped,     // the clipped ratio loss of GRPO and PPO, on sampled completions
  likelihood,  // cross-entropy
};

// A loss of your own. From the log-probabilities, it returns the loss's derivative by each.
using Slopes = std::function<PerToken(const PerToken& log_probs)>;

using Metrics = std::map<std::string, double>;

class __attribute__((visibility("default"))) Policy {
 public:
  // From a folder that transformers 5 or Rollmesh has saved.
  explicit Policy(const std::filesystem::path& folder, const Settings& settings = {});
  Policy(const Policy&) = delete;
  Policy& operator=(const Policy&) = delete;
  ~Policy();

  // `count` for each prompt in turn.
  std::vector<Sample> sample(const std::vector<Tokens>& prompts, int count);
  // Under the current weights, at the settings' temperature.
  PerToken score(const std::vector<Sample>& samples);
  // One update. Neighbours with the same prompt compute it once.
  Metrics train(const std::vector<Sample>& samples, Loss loss);
  Metrics train(const std::vector<Sample>& samples, const Slopes& loss);
  // For `from_pretrained`, with any adapters merged. The folder must not exist yet.
  void save(const std::filesystem::path& folder) const;

 private:
  class Engine;
  std::unique_ptr<Engine> engine_;
};

}  // namespace rollmesh
