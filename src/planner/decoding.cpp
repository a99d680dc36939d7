#include "planner/decoding.h"

#include <algorithm>
#include <cmath>

namespace rollmesh::planner {
namespace {

// The standard deviation of the logarithm of a completion's length. With this value, the longest of
// a hundred completions is about four times the mean.
constexpr double usual_log_deviation = 0.7;
// A measured spread is matched within these limits.
constexpr double min_log_deviation = 0.01;
constexpr double max_log_deviation = 3;

// The probability that at least one of `completions` completions is unfinished, if each is
// unfinished with probability `alive`.
double any_alive(double alive, double completions) { return 1 - std::pow(1 - alive, completions); }

}  // namespace

LengthDistribution::LengthDistribution(double mean, double longest, std::optional<double> stddev)
    : mean_(std::min(mean, longest)) {
  if (!stddev) {
    fit_mean(usual_log_deviation, longest);
    return;
  }
  double low = min_log_deviation;
  double high = max_log_deviation;
  for (int round = 0; round < 10; ++round) {
    const double middle = (low + high) / 2;
    fit_mean(middle, longest);
    (stddev_ < *stddev ? low : high) = middle;
  }
}

void LengthDistribution::fit_mean(double log_deviation, double longest) {
  // The slices start after the first token, which the prefill samples. Later slices are wider,
  // because most completions end early.
  const auto edge = [&](int index) { return (longest - 1) * std::pow(real(index) / slices, 2); };
  const auto fill = [&](double log_median) {
    double sum = 1;
    for (int index = 0; index < slices; ++index) {
      const double position = 1 + ((edge(index) + edge(index + 1)) / 2);
      const double alive =
          std::erfc((std::log(position) - log_median) / (log_deviation * std::sqrt(2))) / 2;
      slices_.at(index) = {position, edge(index + 1) - edge(index), alive};
      sum += alive * slices_.at(index).width;
    }
    return sum;
  };
  // Bisects for the median at which the truncated distribution has the requested mean.
  double low = -10;
  double high = 40;
  for (int round = 0; round < 50; ++round) {
    const double middle = (low + high) / 2;
    (fill(middle) < mean_ || mean_ == longest ? low : high) = middle;
  }
  double mean_square = 1;
  for (const auto& [position, width, alive] : slices_) mean_square += 2 * position * width * alive;
  stddev_ = std::sqrt(std::max(0.0, mean_square - (mean_ * mean_)));
}

double count_decode_steps(const LengthDistribution& lengths, double completions) {
  double rounds = 0;
  for (const auto& [position, width, alive] : lengths.list_slices())
    rounds += width * any_alive(alive, completions);
  return rounds;
}

DecodeTime time_generation(const CostModel& cost, const DecodeBatch& batch,
                           const LengthDistribution& lengths) {
  const auto [rows, samples, prompt, cache, pass_tokens, replicas, samples_per_read,
              max_sequences] = batch;
  const double pp = real(cost.pp());
  const double per_token = cost.constants().token_seconds;

  const double prefills =
      std::max(std::ceil(rows * prompt / pass_tokens), std::min(pp, rows * prompt));
  const double chunk = rows * prompt / prefills;
  const double prefill =
      cost.forward({chunk, chunk * prompt / 2, 0, rows * samples / prefills}).seconds(prefills) +
      (rows * samples * per_token);

  const double completions = rows * samples;
  // Rows are dealt out before their lengths are known, so one replica has the most tokens to
  // decode. An even spread with a deviation of 1 has a width of sqrt(12).
  const double busiest =
      1 + expect_excess(std::sqrt(12 / completions) * lengths.stddev() / lengths.mean(), replicas);
  DecodeTime result = {.seconds = prefill};
  result.ready.fill(prefill);
  double waves = 0;
  for (const auto& [position, width, alive] : lengths.list_slices()) {
    // Generation lasts until the longest completion on any replica has ended.
    const double any_running = any_alive(alive, completions * replicas);
    if (any_running < 1e-6) break;
    const double unfinished =
        std::max(1.0, completions * std::min(1.0, busiest * alive / any_running));
    const double cached_per_sequence = position + (prompt / samples);
    const double concurrent = std::clamp(
        std::min({cache / cached_per_sequence, pp * pass_tokens, max_sequences}), 1.0, unfinished);
    const double in_flight = std::min(pp, concurrent);
    const double tokens = concurrent / in_flight;
    const double prompts =
        std::min(tokens, rows * any_alive(alive, samples) / any_running * tokens / unfinished);
    const double prompt_reads = std::max({1.0, prompts, tokens / samples_per_read});
    const PipelineTime pass =
        cost.forward({tokens, tokens * (prompt + position),
                      (tokens * position) + (prompt_reads * prompt), tokens, tokens});
    const double decode_step =
        std::max(in_flight * pass.slowest, pass.total) + (concurrent * per_token);
    const double seconds = width * decode_step * unfinished / concurrent;
    result.seconds += any_running * seconds;
    waves += any_running * seconds * unfinished / concurrent;
    for (int part = 0; part < DecodeTime::parts; ++part) {
      result.ready.at(part) +=
          any_alive(alive,
                    std::max(samples, completions * replicas * (part + 1) / DecodeTime::parts)) *
          seconds;
    }
  }
  // If the cache or the pass cannot hold all sequences, they run in waves, oldest first. The first
  // rows are then complete sooner.
  waves = std::max(1.0, (waves + prefill) / result.seconds);
  for (int part = 0; part < DecodeTime::parts; ++part) {
    const double row_fraction = std::ceil(rows * (part + 1) / DecodeTime::parts) / std::ceil(rows);
    result.ready.at(part) *= row_fraction + ((1 - row_fraction) / waves);
  }
  return result;
}

}  // namespace rollmesh::planner
