// Prints the machine's float32 peak in GFLOP/s: independent multiply-adds on every thread, with no
// memory traffic. It gives the best trial and the mean, which is lower where cores are shared.
// Built for this machine alone.
#include <algorithm>
#include <cstdio>

#include "base/integers.h"
#include "base/stopwatch.h"

namespace {

#ifdef __AVX512F__
constexpr int lanes = 16;
#elif defined(__AVX__)
constexpr int lanes = 8;
#else
constexpr int lanes = 4;
#endif
using Vec [[gnu::vector_size(4 * lanes)]] = float;

constexpr int chains = 12;
constexpr rollmesh::int64_t rounds = 100'000'000;

void spin() {
  volatile float unknown = 0.5F;  // so that the compiler can neither fold nor merge the chains
  const Vec factor = Vec{} + unknown;
  Vec sums[chains];  // NOLINT(*-avoid-c-arrays): std::array drops a vector type's attributes
  for (Vec& sum : sums) sum = Vec{} + unknown;
  for (rollmesh::int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vec& sum : sums) sum = (sum * factor) + factor;
  }
  for (const Vec& sum : sums) {
    for (int lane = 0; lane < lanes; ++lane) unknown = unknown + sum[lane];
  }
}

}  // namespace

int main() {
  constexpr int trials = 10;
  double best = 0;
  double seconds = 0;
  double flops = 0;
  for (int trial = 0; trial < trials; ++trial) {
    flops = 0;
    const rollmesh::Stopwatch watch;
#pragma omp parallel reduction(+ : flops)
    {
      spin();
      flops += 2.0 * lanes * chains * rounds;
    }
    best = std::max(best, flops / watch.seconds());
    seconds += watch.seconds();
  }
  std::printf("%.1f %.1f\n", best / 1e9, trials * flops / seconds / 1e9);
}
