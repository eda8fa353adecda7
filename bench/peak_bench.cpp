// Prints how many float32 operations one core does in a second, when it does nothing but multiply and add in registers.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>

namespace {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;

/// Enough independent sums to hide the latency of each multiply-add.
constexpr int kSums = 12;
constexpr int kRounds = 10'000'000;

volatile float opaque = 0.5F;  // Keeps the compiler from working the sums out, or dropping them.

double operations_per_second() {
  const Vector factor = Vector{} + opaque;
  std::array<Vector, kSums> sums{};
  for (Vector& sum : sums) {
    sum += opaque;
  }
  const auto start = std::chrono::steady_clock::now();
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) {
      sum = (sum * factor) + factor;
    }
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  for (const Vector& sum : sums) {
    opaque = sum[0] / 2;
  }
  return 2.0 * kLanes * kSums * kRounds / time.count();
}

}  // namespace

int main() {
  double best = 0;
  for (int run = 0; run < 10; ++run) {
    best = std::max(best, operations_per_second());
  }
  std::printf("%g\n", best);
}
