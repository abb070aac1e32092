// The one way in which kernels start: on XLA's stream, with no wait and no allocation, so that a
// CUDA graph can capture them.
#pragma once

#include "common/call.h"
#include "cuda/loading.h"
#include "cuda/scalar_math.h"

// Without the second bound, the compiler spills registers to reach an occupancy of its own choice.
#define JAXDENSE_KERNEL(max_threads) __global__ void __launch_bounds__(max_threads, 1)

namespace jaxdense::cuda {

inline constexpr int kWarp = 32;
// For kernels that have no reason for another size.
inline constexpr int kThreads = 256;

// Grids have one axis, the only one that may exceed 65,535.
struct Grid {
  int64_t blocks;
  int threads = kThreads;
  int shared_bytes = 0;
};

template <auto kKernel, class... Arguments>
void Launch(Grid grid, cudaStream_t stream, const Arguments&... arguments) {
  static_assert((sizeof(Arguments) + ...) <= 4096, "the limit of drivers before CUDA 12.1");
  if (grid.blocks > INT32_MAX) Refuse("the call needs more than 2^31 - 1 thread blocks");
  if (kIsListed<kKernel> && grid.shared_bytes > 48 << 10) Load<kKernel>();
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  Check(cudaLaunchKernelEx(&config, kKernel, arguments...));
}

// Takes the block's number apart, from the fastest axis to the slowest.
class BlockNumber {
 public:
  JAXDENSE_FORMULA uint32_t Take(int64_t size) {
    const uint32_t index = rest_ % static_cast<uint32_t>(size);
    rest_ /= static_cast<uint32_t>(size);
    return index;
  }
  JAXDENSE_FORMULA uint32_t rest() const { return rest_; }

 private:
  uint32_t rest_ = blockIdx.x;
};

template <class Body>
JAXDENSE_KERNEL(kThreads) ForEachItem(const __grid_constant__ Body body, int64_t items) {
  BlockNumber block;
  const int64_t item = int64_t{block.Take(CeilDiv(items, kThreads))} * kThreads + threadIdx.x;
  if (item < items) body(block.rest(), item);
}

// Calls body(group, item) in a thread of its own for each item of each group.
template <class Body>
void LaunchItems(const Body& body, int64_t groups, int64_t items, cudaStream_t stream) {
  Launch<ForEachItem<Body>>({groups * CeilDiv(items, kThreads)}, stream, body, items);
}

}  // namespace jaxdense::cuda
