// Teaches a model to write one token as often as it can, with REINFORCE as a custom loss.
// Usage: favour MODEL_FOLDER NEW_FOLDER TOKEN_ID LEARNING_RATE
#include <rollmesh/rollmesh.h>

#include <algorithm>
#include <iostream>
#include <numeric>

namespace {

constexpr int steps = 40;
constexpr int samples_per_step = 32;
constexpr int length = 8;

void learn(rollmesh::Policy& policy, int favourite) {
  for (int step = 1; step <= steps; ++step) {
    const std::vector<rollmesh::Sample> samples = policy.sample({{favourite}}, samples_per_step);
    std::vector<float> rewards;
    for (const rollmesh::Sample& sample : samples) {
      rewards.push_back(static_cast<float>(std::ranges::count(sample.completion, favourite)) /
                        length);
    }
    const float mean = std::reduce(rewards.begin(), rewards.end()) / samples_per_step;
    policy.train(samples, [&](const rollmesh::PerToken& log_probs) {
      rollmesh::PerToken grads;
      for (std::size_t index = 0; index < log_probs.size(); ++index) {
        grads.emplace_back(log_probs[index].size(), (mean - rewards[index]) / samples_per_step);
      }
      return grads;
    });
    std::cout << "step " << step << " reward " << mean << '\n';
  }
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 5)
    throw std::runtime_error("usage: favour MODEL_FOLDER NEW_FOLDER TOKEN_ID LEARNING_RATE");
  // Workers 0 and 1 train as two pipeline stages, and worker 2 generates.
  rollmesh::Policy policy(arguments[1], {.max_prompt_tokens = 1,
                                         .max_new_tokens = length,
                                         .learning_rate = std::stod(arguments[4]),
                                         .train = {.pp = 2},
                                         .generate = {.first_worker = 2}});
  learn(policy, std::stoi(arguments[3]));
  policy.save(arguments[2]);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
