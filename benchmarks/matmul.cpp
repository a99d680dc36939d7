// Prints the GFLOP/s of linear layers with SmolLM2-135M's shapes, for each implementation of the
// kernels named on the command line. Every matmul has its own weights, so that they come from main
// memory as in a real pass.
#include <algorithm>
#include <cstdio>

#include "base/stopwatch.h"
#include "kernels/select.h"

namespace rollmesh::kernels {
namespace {

constexpr int64_t weight_floats = 100'000'000;

// Runs `matmul` on every layer, and returns the best GFLOP/s of three trials.
template <class Matmul>
double best_gflops(const std::vector<WeightAndBias>& layers, double flops, const Matmul& matmul) {
  double best = 0;
  for (int trial = 0; trial < 3; ++trial) {
    const Stopwatch watch;
    for (const WeightAndBias& layer : layers) matmul(layer);
    best = std::max(best, flops * static_cast<double>(layers.size()) / watch.seconds() / 1e9);
  }
  return best;
}

void measure(const Kernels& kernels, int64_t outputs, int64_t inputs) {
  const auto filled = [&](int64_t rows, int64_t columns) {
    return kernels.empty({rows, columns}, at::kFloat).fill_(0.01);
  };
  std::vector<WeightAndBias> layers(ceil_div(weight_floats, outputs * inputs));
  for (WeightAndBias& layer : layers)
    layer.weight = {.value = filled(outputs, inputs), .grad = filled(outputs, inputs)};
  std::printf("%-12s %6ld x %4ld", kernels.name().c_str(), outputs, inputs);
  for (const int64_t tokens : {8, 32, 128, 600}) {
    const Tensor x = filled(tokens, inputs);
    const auto flops = static_cast<double>(2 * tokens * outputs * inputs);
    std::printf(" %9.0f", best_gflops(layers, flops, [&](const WeightAndBias& layer) {
                  return kernels.linear(x, layer, {});
                }));
    if (tokens < 600) continue;
    const Tensor dy = filled(tokens, outputs);
    std::printf(" %12.0f\n", best_gflops(layers, 2 * flops, [&](const WeightAndBias& layer) {
                  return kernels.linear_backward(dy, x, layer);
                }));
  }
}

}  // namespace
}  // namespace rollmesh::kernels

int main(int argc, char** argv) {
  namespace kernels = rollmesh::kernels;
  std::vector<std::string> names(argv + 1, argv + argc);
  if (names.empty()) names = {"auto", "reference"};
  std::puts("kernels      outputs x inputs 8 tokens       32       128       600 600 backward");
  for (const auto& [outputs, inputs] :
       {std::pair{960, 576}, {576, 576}, {3072, 576}, {576, 1536}, {49152, 576}}) {
    for (const std::string& name : names)
      kernels::measure(*kernels::select(at::kCPU, name), outputs, inputs);
  }
}
