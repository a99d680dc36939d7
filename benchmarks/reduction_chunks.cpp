// Prints what exact sums across tp cost: the time of SmolLM2-135M's layers on one worker, when it
// cuts its sums as a call with another tp does. The cases take turns.
#include <algorithm>
#include <array>
#include <cstdio>
#include <deque>

#include "base/stopwatch.h"
#include "kernels/select.h"
#include "model/decoder.h"

namespace rollmesh::model {
namespace {

constexpr std::array<int64_t, 4> other_tps = {1, 2, 4, 8};
constexpr int turns = 21;

schema::ModelSpec make_small_model() {
  return {.family = "llama",
          .vocabulary = 16,
          .hidden = 576,
          .intermediate = 1536,
          .heads = 9,
          .kv_heads = 3,
          .head_size = 64,
          .max_positions = 512,
          .windows = std::vector<int64_t>(30),
          .rope_frequencies = std::vector<float>(32),
          .gated = true,
          .tied = true};
}

double time_pass(const Decoder& decoder, int64_t tokens) {
  const Range all = {0, tokens};
  const ForwardContext pass = decoder.make_context({std::vector<int64_t>(tokens), {{all, {all}}}});
  const Stopwatch watch;
  const Tensor stream = decoder.forward(pass, decoder.embed(pass));
  return watch.seconds();
}

void compare_cuts() {
  std::deque<Decoder> decoders;
  for (const int64_t tp : other_tps) {
    Weights& weights =
        decoders
            .emplace_back(make_small_model(), kernels::select(at::kCPU, "auto"), StorageOptions{},
                          ParallelContext{.matched_tp_sizes = {1, tp}})
            .weights();
    for (const Tensor& values : weights.owned()) values.fill_(0.01);
    weights.finish_loading(0);
  }
  std::puts("| Tokens in a pass | Beside `tp: 2` | `tp: 4` | `tp: 8` |\n|---|---|---|---|");
  for (const int64_t tokens : {32, 256}) {
    std::array<std::array<double, turns>, other_tps.size()> ratios = {};
    for (int turn = 0; turn < turns; ++turn) {
      const double whole = time_pass(decoders.front(), tokens);
      for (std::size_t index = 1; index < decoders.size(); ++index)
        ratios[index][turn] = time_pass(decoders[index], tokens) / whole;
    }
    std::printf("| %ld |", tokens);
    for (std::size_t index = 1; index < decoders.size(); ++index) {
      std::ranges::sort(ratios[index]);
      std::printf(" %+.1f%% |", 100 * (ratios[index][turns / 2] - 1));
    }
    std::puts("");
  }
}

}  // namespace
}  // namespace rollmesh::model

int main() { rollmesh::model::compare_cuts(); }
