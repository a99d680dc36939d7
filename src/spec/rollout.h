#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/integers.h"
#include "spec/kept_set.h"

// The items that flow between calls.
namespace rollmesh::spec {

using Token = std::int32_t;

struct Prompt {
  int64_t row = 0;  // in the data file
  std::vector<Token> tokens;
};

struct Batch {
  int64_t step = 0;
  std::vector<Prompt> prompts;
};

enum class Finish { stop, length };

// One completion. Each vector that is filled has an entry per token.
struct Sample {
  std::vector<Token> tokens;
  std::vector<bool> mask;         // whether the token counts in the loss
  std::vector<float> log_probs;   // the sampler's
  std::vector<int64_t> versions;  // of the weights that drew it
  std::vector<KeptSet> kept;      // empty without top-k and top-p
  std::vector<float> reference_log_probs;
  Finish finish = Finish::length;
  std::optional<double> reward;  // a sample without one is left out of baseline and loss
  double advantage = 0;
};

// Names a result that a worker holds.
struct Handle {
  int64_t worker = 0;
  int64_t id = 0;
};

// The worker keeps the result while a copy of this lives.
using Held = std::shared_ptr<const Handle>;

// One prompt's samples. On the controller they have only what rewards and logs read: `tokens`,
// `log_probs`, `finish`, `reward` and `advantage`. The rest stays on the workers.
struct Group {
  int64_t step = 0;
  int64_t index = 0;       // of the prompt in its batch
  int64_t batch_size = 0;  // so that a consumer knows when the step is complete
  Prompt prompt;
  std::vector<Sample> samples;
  double generate_seconds = 0;       // since the batch's previous group was done
  std::optional<double> divergence;  // from the reference, summed over the tokens
  Held whole;
};

// All that a step did.
struct Record {
  int64_t step = 0;
  std::vector<Group> groups;
  std::map<std::string, double> metrics;
};

// The names of the edges that carry them.
namespace items {
inline constexpr const char* batch = "batch";
inline constexpr const char* group = "group";
inline constexpr const char* record = "record";
inline constexpr const char* weights = "weights";  // no value: leave to sample one more batch
}  // namespace items

}  // namespace rollmesh::spec
