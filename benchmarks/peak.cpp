// Prints the machine's peak float32 GFLOP/s, measured with independent multiply-adds on every
// thread and no memory traffic. The two numbers are the best trial and the mean, which is lower on
// shared cores. The program is compiled with -march=native, so it may not run on another machine.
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

void run_multiply_adds() {
  volatile float unknown = 0.5F;  // volatile stops the compiler from folding or merging the chains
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
      run_multiply_adds();
      flops += 2.0 * lanes * chains * rounds;
    }
    best = std::max(best, flops / watch.seconds());
    seconds += watch.seconds();
  }
  std::printf("%.1f %.1f\n", best / 1e9, trials * flops / seconds / 1e9);
}
