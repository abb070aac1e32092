// The machine's limits: prints the GFLOP/s of fused multiply-adds and the GB/s of a copy (bytes
// read plus bytes written), each on all cores. Built with -march=native by machine.py.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * kLanes)));

// Twelve independent chains cover the latency of every multiply-add unit.
constexpr int kChains = 12, kRounds = 4'000'000;
// In all as large as the operands of the row-wise benchmarks.
constexpr size_t kCopyBytes = 32 << 20;

void MultiplyAdd() {
  volatile float seed = 0.5f;
  const Vector factor = Vector{} + seed;
  Vector sums[kChains];
  for (Vector& sum : sums) sum = Vector{} + seed;
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
  for (const Vector& sum : sums) seed = sum[0];
}

template <class Work>
double BestSeconds(int threads, const Work& work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 30; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int i = 0; i < threads; ++i) pool.emplace_back(work, i);
    for (std::thread& thread : pool) thread.join();
    best = std::min(
        best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const double multiply = BestSeconds(threads, [](int) { MultiplyAdd(); });
  std::vector<char> from(kCopyBytes, 1), to(kCopyBytes, 2);
  const size_t share = kCopyBytes / threads;
  const double copy =
      BestSeconds(threads, [&](int i) { std::memcpy(&to[i * share], &from[i * share], share); });
  std::printf("%f %f\n", 2e-9 * threads * kRounds * kChains * kLanes / multiply,
              2e-9 * share * threads / copy);
}
