#include "schema/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace rollmesh::schema {
namespace {

// Llama 3 divides the frequency by the whole factor for pairs that rotate fewer than `low` times
// over the original context. It keeps those that rotate more than `high` times, and interpolates in
// between.
double llama3_scale(const HfConfig& config, const std::string& section, double frequency) {
  const double low = config.number(section + ".low_freq_factor");
  const double high = config.number(section + ".high_freq_factor");
  const double context = config.number(section + ".original_max_position_embeddings");
  const double rotations = context * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp((rotations - low) / (high - low), 0.0, 1.0);
  return std::lerp(1 / config.number(section + ".factor"), 1.0, kept);
}

double frequency_scale(const HfConfig& config, const std::string& section, double frequency) {
  const std::string& type = config.text(section + ".rope_type");
  if (type == "default") return 1;
  if (type == "linear") return 1 / config.number(section + ".factor");
  if (type == "llama3") return llama3_scale(config, section, frequency);
  config.refuse(section + ".rope_type", "default, linear and llama3");
}

}  // namespace

std::vector<float> rope_frequencies(const HfConfig& config, const std::string& section,
                                    int64_t head_size) {
  config.require_flag("rope_interleaved", false);
  for (const std::string& prefix : {std::string(), section + "."}) {
    const std::string key = prefix + "partial_rotary_factor";
    if (config.has(key) && config.number(key) != 1) config.refuse(key, "rope on the whole head");
  }
  const auto base = static_cast<float>(config.number(section + ".rope_theta"));
  std::vector<float> frequencies;
  for (int64_t pair = 0; pair < head_size / 2; ++pair) {
    // The models were trained with float32 frequencies. More precise ones would give noticeably
    // different angles at large positions.
    const float frequency =
        1.0F / std::pow(base, static_cast<float>(2 * pair) / static_cast<float>(head_size));
    frequencies.push_back(
        static_cast<float>(frequency * frequency_scale(config, section, frequency)));
  }
  return frequencies;
}

}  // namespace rollmesh::schema
