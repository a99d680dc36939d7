#include "schema/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace rollmesh::schema {
namespace {

// Llama 3 slows the pairs that turn less than `low` times over the original context by the whole
// factor, leaves those that turn more than `high` times alone, and blends in between.
double llama3_scale(const HfConfig& config, double frequency) {
  const double low = config.number("rope_parameters.low_freq_factor");
  const double high = config.number("rope_parameters.high_freq_factor");
  const double context = config.number("rope_parameters.original_max_position_embeddings");
  const double turns = context * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
  return std::lerp(1 / config.number("rope_parameters.factor"), 1.0, kept);
}

double scale(const HfConfig& config, double frequency) {
  const std::string& type = config.text("rope_parameters.rope_type");
  if (type == "default") return 1;
  if (type == "linear") return 1 / config.number("rope_parameters.factor");
  if (type == "llama3") return llama3_scale(config, frequency);
  config.refuse("rope_parameters.rope_type", "default, linear and llama3");
}

}  // namespace

std::vector<float> rope_frequencies(const HfConfig& config, int64_t head_size) {
  for (const char* key : {"partial_rotary_factor", "rope_parameters.partial_rotary_factor"}) {
    if (config.has(key) && config.number(key) != 1) config.refuse(key, "rope on the whole head");
  }
  const auto base = static_cast<float>(config.number("rope_parameters.rope_theta"));
  std::vector<float> frequencies;
  for (int64_t pair = 0; pair < head_size / 2; ++pair) {
    // In float32, as the models were trained: at far positions the rounding shows.
    const float frequency =
        1.0F / std::pow(base, static_cast<float>(2 * pair) / static_cast<float>(head_size));
    frequencies.push_back(static_cast<float>(frequency * scale(config, frequency)));
  }
  return frequencies;
}

}  // namespace rollmesh::schema
