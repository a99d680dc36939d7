#include "planner/decoding.h"

#include <algorithm>
#include <cmath>

namespace rollmesh::planner {
namespace {

// Of a length's logarithm. The longest of a hundred answers is then about four times the mean.
constexpr double length_deviation = 0.7;

// The chance that any of that many answers is still going.
double any_alive(double alive, double answers) { return 1 - std::pow(1 - alive, answers); }

}  // namespace

LengthDistribution::LengthDistribution(double mean, double longest)
    : mean_(std::min(mean, longest)) {
  // The first token comes with the prompt. Slices widen, since most answers end early.
  const auto edge = [&](int index) { return (longest - 1) * std::pow(real(index) / slices, 2); };
  const auto fill = [&](double log_median) {
    double sum = 1;
    for (int index = 0; index < slices; ++index) {
      const double position = 1 + ((edge(index) + edge(index + 1)) / 2);
      const double alive =
          std::erfc((std::log(position) - log_median) / (length_deviation * std::sqrt(2))) / 2;
      slices_.at(index) = {position, edge(index + 1) - edge(index), alive};
      sum += alive * slices_.at(index).width;
    }
    return sum;
  };
  double low = -10;
  double high = 40;
  for (int round = 0; round < 50; ++round) {
    const double middle = (low + high) / 2;
    (fill(middle) < mean_ || mean_ == longest ? low : high) = middle;
  }
}

double count_rounds(const LengthDistribution& lengths, double answers) {
  double rounds = 0;
  for (const auto& [position, width, alive] : lengths.list())
    rounds += width * any_alive(alive, answers);
  return rounds;
}

DecodeTime decode(const CostModel& cost, const DecodeBatch& batch,
                  const LengthDistribution& lengths) {
  const auto [rows, samples, prompt, cache, pass_tokens, replicas] = batch;
  const double pp = real(cost.pp());
  const double per_token = cost.tuning().token_seconds;

  const double prefills =
      std::max(std::ceil(rows * prompt / pass_tokens), std::min(pp, rows * prompt));
  const double piece = rows * prompt / prefills;
  const double prefill =
      cost.forward({piece, piece * prompt / 2, 0, rows * samples / prefills}).seconds(prefills) +
      (rows * samples * per_token);

  const double answers = rows * samples;
  DecodeTime result = {.seconds = prefill};
  result.ready.fill(prefill);
  double waves = 0;
  for (const auto& [position, width, alive] : lengths.list()) {
    // The tail is that of the longest answer on any replica.
    const double going = any_alive(alive, answers * replicas);
    if (going < 1e-6) break;
    const double count = std::max(1.0, answers * alive / going);
    const double held = position + (prompt / samples);
    const double together = std::clamp(std::min(cache / held, pp * pass_tokens), 1.0, count);
    const double in_flight = std::min(pp, together);
    const double tokens = together / in_flight;
    const double prompts =
        std::min(tokens, rows * any_alive(alive, samples) / going * tokens / count);
    const PipelineTime transit =
        cost.forward({tokens, tokens * (prompt + position),
                      (tokens * position) + (std::max(1.0, prompts) * prompt), tokens});
    const double round =
        std::max(in_flight * transit.slowest, transit.total) + (together * per_token);
    const double seconds = width * round * count / together;
    result.seconds += going * seconds;
    waves += going * seconds * count / together;
    for (int part = 0; part < DecodeTime::parts; ++part) {
      result.ready.at(part) +=
          any_alive(alive, std::max(samples, answers * replicas * (part + 1) / DecodeTime::parts)) *
          seconds;
    }
  }
  // Where not all advance together, the oldest go first.
  waves = std::max(1.0, (waves + prefill) / result.seconds);
  for (int part = 0; part < DecodeTime::parts; ++part) {
    const double before = std::ceil(rows * (part + 1) / DecodeTime::parts) / std::ceil(rows);
    result.ready.at(part) *= before + ((1 - before) / waves);
  }
  return result;
}

}  // namespace rollmesh::planner
