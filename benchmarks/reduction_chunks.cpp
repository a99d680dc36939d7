// Prints the cost of making results bit-identical across tp sizes. It times SmolLM2-135M's layers
// on one worker that splits its reductions into the same chunks as a call with a larger tp,
// relative to unsplit reductions. The cases are interleaved, so that a change in load affects them
// all.
#include <algorithm>
#include <array>
#include <cstdio>

#include "base/stopwatch.h"
#include "kernels/select.h"
#include "model/model.h"
#include "schema/model/family.h"

namespace rollmesh::model {
namespace {

constexpr std::array<int64_t, 4> matched_tps = {1, 2, 4, 8};
constexpr int rounds = 21;

schema::ModelSpec make_small_model() {
  return schema::describe_model(Json::parse(R"({
      "model_type": "llama", "vocab_size": 16, "hidden_size": 576, "intermediate_size": 1536,
      "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 30,
      "max_position_embeddings": 512, "hidden_act": "silu", "rms_norm_eps": 1e-5,
      "rope_parameters": {"rope_type": "default", "rope_theta": 1e5}, "tie_word_embeddings": true})"));
}

double time_pass(const Model& model, int64_t tokens) {
  const Range all = {0, tokens};
  const ForwardContext context = model.make_context({std::vector<int64_t>(tokens), {{all, {all}}}});
  const Stopwatch watch;
  const Tensor residual = model.forward(context, model.embed(context), {}, nullptr);
  return watch.seconds();
}

void compare_chunkings() {
  std::vector<std::unique_ptr<Model>> models;
  for (const int64_t tp : matched_tps) {
    models.push_back(make_model(make_small_model(), kernels::select(at::kCPU, "auto"), {},
                                {.matched_tp_sizes = {1, tp}}));
    Weights& weights = models.back()->weights();
    for (const Tensor& values : weights.owned()) values.fill_(0.01);
    weights.finish_loading(0);
  }
  std::puts("| Tokens in a pass | Beside `tp: 2` | `tp: 4` | `tp: 8` |\n|---|---|---|---|");
  for (const int64_t tokens : {32, 256}) {
    std::array<std::array<double, rounds>, matched_tps.size()> ratios = {};
    for (int round = 0; round < rounds; ++round) {
      const double unsplit = time_pass(*models.front(), tokens);
      for (std::size_t index = 1; index < models.size(); ++index)
        ratios[index][round] = time_pass(*models[index], tokens) / unsplit;
    }
    std::printf("| %ld |", tokens);
    for (std::size_t index = 1; index < models.size(); ++index) {
      std::ranges::sort(ratios[index]);
      std::printf(" %+.1f%% |", 100 * (ratios[index][rounds / 2] - 1));
    }
    std::puts("");
  }
}

}  // namespace
}  // namespace rollmesh::model

int main() {  // NOLINT(*-exception-escape)
  rollmesh::model::compare_chunkings();
}
