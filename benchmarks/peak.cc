// The machine's limits: fused multiply-adds and a copy, each on all cores. machine.py builds this
// with -march=native, and times it in turn with the systems.
#include <atomic>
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
constexpr int kChains = 12, kRounds = 250'000;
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
void OnThreads(int threads, const Work& work) {
  std::vector<std::thread> helpers;
  for (int i = 1; i < threads; ++i) helpers.emplace_back(work, i);
  work(0);
  for (std::thread& helper : helpers) helper.join();
}

// Returns the floating-point operations done. Threads take what they can, as a kernel's would.
extern "C" double multiply_add(int threads) {
  constexpr int kItemsEach = 64;
  std::atomic<int> taken{0};
  OnThreads(threads, [&](int) {
    while (taken++ < kItemsEach * threads) MultiplyAdd();
  });
  return 2.0 * kItemsEach * threads * kRounds * kChains * kLanes;
}

// Returns the bytes read plus the bytes written.
extern "C" double copy(int threads) {
  static std::vector<char> from(kCopyBytes, 1), to(kCopyBytes, 2);
  const size_t share = kCopyBytes / threads;
  OnThreads(threads, [&](int i) { std::memcpy(&to[i * share], &from[i * share], share); });
  return 2.0 * share * threads;
}
