// Takes the place of ffi/cuda/hopper.h. There are clusters here, but no warpgroup products.
#pragma once

#include <cuda/ptx.h>

namespace jaxdense::cuda {

inline void AnnounceToCluster() {}
inline void WaitForCluster() { emulator::ClusterBarrier(); }

// A barrier counts the bytes that are still to come.
inline void ExpectBytes(uint64_t* barrier, int bytes) { *barrier = bytes; }

inline void WaitForBytes(uint64_t* barrier) {
  emulator::ClusterBarrier();
  if (*barrier != 0) emulator::Fail("a barrier did not receive the bytes that it expected");
}

template <int kCount>
void SendToBlock(int rank, float* place, const float (&values)[kCount], uint64_t* barrier) {
  const auto there = [&](void* own) {
    return emulator::SharedMemoryOf(rank) + (static_cast<char*>(own) - SharedMemory());
  };
  emulator::CheckAligned(place, sizeof(values));
  __builtin_memcpy(there(place), values, sizeof(values));
  *reinterpret_cast<uint64_t*>(there(barrier)) -= sizeof(values);
}

// Never defined: only discarded statements name them.
void PublishToWarpgroups();
void BeginWarpgroupProducts();
void CommitWarpgroupProducts();
void WaitForWarpgroupProducts();
template <DType kType, int kN, bool kDepthInner>
void MultiplyInWarpgroup(float (*c)[4], const uint32_t (&a)[4], const char* b);

}  // namespace jaxdense::cuda
