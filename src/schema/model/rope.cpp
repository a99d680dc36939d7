#include "schema/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace rollmesh::schema {
namespace {

// `with_sequence_limit` adds this key beside `rope_type`. It is never saved in a config.json.
constexpr const char* sequence_limit_key = "sequence_limit";

// The growth of the attention scores with which YaRN makes up for a longer context.
double yarn_magnitude(double factor, double strength) {
  return factor <= 1 ? 1 : (0.1 * strength * std::log(factor)) + 1;
}

// Computes the `RopeSpec` of one section of a config, for `width` values of each head.
class RopeReader {
 public:
  RopeReader(const HfConfig& config, const std::string& section, int64_t width)
      : config_(config), prefix_(section + "."), width_(width) {}

  [[nodiscard]] RopeSpec read() const {
    const std::string& type = config_.text(prefix_ + "rope_type");
    if (type == "default") return scaled([](int64_t, double) { return 1.0; });
    if (type == "linear") return scaled([&](int64_t, double) { return 1 / positive("factor"); });
    if (type == "llama3") return llama3();
    if (type == "yarn") return yarn();
    if (type == "longrope") return longrope();
    if (type == "proportional") return proportional();
    config_.refuse(prefix_ + "rope_type",
                   "default, linear, llama3, yarn, longrope and proportional");
  }

 private:
  [[nodiscard]] double positive(const char* key) const {
    const double value = config_.number(prefix_ + key);
    if (!(value > 0)) config_.refuse(prefix_ + key, "numbers above 0");
    return value;
  }

  // transformers takes a value of 0 to mean that the key is not set.
  [[nodiscard]] double positive_or(const char* key, double fallback) const {
    return config_.number_or(prefix_ + key, 0) == 0 ? fallback : positive(key);
  }

  [[nodiscard]] double original_context() const {
    return positive("original_max_position_embeddings");
  }

  // How many times as long as the original context the model's is.
  [[nodiscard]] double extension() const {
    return positive_or("factor", config_.number("max_position_embeddings") / original_context());
  }

  [[nodiscard]] float attention_factor_or(double fallback) const {
    return static_cast<float>(config_.number_or(prefix_ + "attention_factor", fallback));
  }

  // Multiplies each pair's unscaled frequency by `scale(pair, frequency)`.
  template <class Scale>
  [[nodiscard]] RopeSpec scaled(const Scale& scale) const {
    const auto base = static_cast<float>(positive("rope_theta"));
    RopeSpec rope;
    for (int64_t pair = 0; pair < width_ / 2; ++pair) {
      // The models were trained with float32 frequencies. More precise ones would give noticeably
      // different angles at large positions.
      const float frequency =
          1.0F / std::pow(base, static_cast<float>(2 * pair) / static_cast<float>(width_));
      rope.frequencies.push_back(static_cast<float>(frequency * scale(pair, frequency)));
    }
    return rope;
  }

  // Llama 3 divides the frequency by the whole factor for pairs that rotate fewer than `low` times
  // over the original context. It keeps those that rotate more than `high` times, and interpolates
  // in between.
  [[nodiscard]] RopeSpec llama3() const {
    const double low = config_.number(prefix_ + "low_freq_factor");
    const double high = config_.number(prefix_ + "high_freq_factor");
    return scaled([&](int64_t, double frequency) {
      const double rotations = original_context() * frequency / (2 * std::numbers::pi);
      const double kept = std::clamp((rotations - low) / (high - low), 0.0, 1.0);
      return std::lerp(1 / positive("factor"), 1.0, kept);
    });
  }

  // YaRN does the same as Llama 3, but interpolates by the index of the pair.
  [[nodiscard]] RopeSpec yarn() const {
    const auto pair_that_rotates = [&](double times) {
      return real(width_) * std::log(original_context() / (2 * std::numbers::pi * times)) /
             (2 * std::log(positive("rope_theta")));
    };
    // transformers reads this key from the top section, even if each kind of layer has its own.
    const bool truncates = config_.flag_or("rope_parameters.truncate", true);
    const double fast = pair_that_rotates(positive_or("beta_fast", 32));
    const double slow = pair_that_rotates(positive_or("beta_slow", 1));
    const double first = std::max(truncates ? std::floor(fast) : fast, 0.0);
    const double last = std::min(truncates ? std::ceil(slow) : slow, real(width_ - 1));
    const double span = first == last ? 0.001 : last - first;
    const double factor = extension();
    RopeSpec rope = scaled([&](int64_t pair, double) {
      return std::lerp(1.0, 1 / factor, std::clamp((real(pair) - first) / span, 0.0, 1.0));
    });
    const double own = positive_or("mscale", 0);
    const double all = positive_or("mscale_all_dim", 0);
    rope.attention_factor = attention_factor_or(own > 0 && all > 0 ? yarn_magnitude(factor, own) /
                                                                         yarn_magnitude(factor, all)
                                                                   : yarn_magnitude(factor, 1));
    return rope;
  }

  [[nodiscard]] RopeSpec longrope() const {
    const std::string limit = prefix_ + sequence_limit_key;
    const bool is_short = config_.has(limit) && config_.number(limit) <= original_context();
    // Both sets are checked, so that a job does not fail once it knows its lengths.
    for (const char* key : {"short_factor", "long_factor"}) {
      const std::vector<double> factors = config_.numbers(prefix_ + key);
      if (std::ssize(factors) != width_ / 2 || std::ranges::min(factors) <= 0)
        config_.refuse(prefix_ + key, concat("a list of ", width_ / 2, " numbers above 0"));
    }
    const std::vector<double> factors =
        config_.numbers(prefix_ + (is_short ? "short_factor" : "long_factor"));
    RopeSpec rope = scaled([&](int64_t pair, double) { return 1 / factors[pair]; });
    const double growth = std::log(std::max(extension(), 1.0)) / std::log(original_context());
    rope.attention_factor = attention_factor_or(std::sqrt(1 + growth));
    return rope;
  }

  // The pairs span the whole head, and only the fastest of them rotate.
  [[nodiscard]] RopeSpec proportional() const {
    const double fraction = config_.number_or(prefix_ + "partial_rotary_factor", 1);
    const double rotated = std::floor(fraction * real(width_) / 2);
    return scaled([&](int64_t pair, double) {
      return real(pair) < rotated ? 1 / positive_or("factor", 1) : 0.0;
    });
  }

  const HfConfig& config_;
  std::string prefix_;
  int64_t width_;
};

// Whether `partial_rotary_factor` leaves the last values of a head out of the pairs.
bool narrows_head(const HfConfig& config, const std::string& section) {
  return config.number_or(section + ".partial_rotary_factor", 1) != 1 &&
         config.text(section + ".rope_type") != "proportional";
}

}  // namespace

RopeSpec read_rope(const HfConfig& config, const std::string& section, int64_t head_size) {
  const std::string key = "partial_rotary_factor";
  const std::string supported = "rope on the whole head in this family";
  if (config.number_or(key, 1) != 1) config.refuse(key, supported);
  if (narrows_head(config, section)) config.refuse(section + "." + key, supported);
  return read_partial_rope(config, section, head_size);
}

RopeSpec read_partial_rope(const HfConfig& config, const std::string& section, int64_t head_size) {
  config.require_flag("rope_interleaved", false);
  if (!narrows_head(config, section)) return RopeReader(config, section, head_size).read();
  const std::string key = section + ".partial_rotary_factor";
  const double width = std::floor(real(head_size) * config.number(key));
  if (width < 2 || width > real(head_size) || std::fmod(width, 2) != 0)
    config.refuse(key, "fractions that leave an even number of a head's values to rotate");
  return RopeReader(config, section, static_cast<int64_t>(width)).read();
}

double yarn_score_factor(const HfConfig& config, const std::string& section) {
  const double strength = config.number_or(section + ".mscale_all_dim", 0);
  if (strength == 0 || config.text(section + ".rope_type") == "default") return 1;
  return std::pow(yarn_magnitude(config.number(section + ".factor"), strength), 2);
}

std::vector<int64_t> read_rope_axes(const HfConfig& config, const std::string& section,
                                    const RopeSpec& rope, const std::vector<double>& fallback) {
  const std::string key = section + ".mrope_section";
  const std::vector<double> pairs = config.has(key) ? config.numbers(key) : fallback;
  if (pairs.size() != 3) config.refuse(key, "a number of pairs for each of three axes");
  std::vector<int64_t> axes;
  for (int64_t pair = 0; pair < std::ssize(rope.frequencies); ++pair)
    axes.push_back(real(pair) < 3 * pairs[pair % 3] ? pair % 3 : 0);
  return axes;
}

HfConfig with_sequence_limit(const HfConfig& config, int64_t tokens) {
  constexpr std::string_view type_key = "rope_type";
  HfConfig::Values values = config.values();
  for (const auto& [key, value] : config.values()) {
    if (key.ends_with(type_key) && value == HfConfig::Value(std::string("longrope")))
      values[key.substr(0, key.size() - type_key.size()) + sequence_limit_key] = tokens;
  }
  return HfConfig(std::move(values));
}

}  // namespace rollmesh::schema
