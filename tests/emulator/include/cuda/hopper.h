// Takes the place of ffi/cuda/hopper.h. It has all but the warpgroup products.
#pragma once

#include <cuda/ptx.h>

#include "ops/generated/tensor.h"

namespace jaxdense::cuda {

inline void AnnounceToCluster() {}
inline void WaitForCluster() { emulator::ClusterBarrier(); }
inline bool IsElected() { return threadIdx.x % 32 == 0; }

struct Barrier {
  int32_t bytes_to_come;
  uint8_t arrivals, arrivals_to_come, phase;

  void Count(int arrived, int bytes) {
    arrivals_to_come -= arrived, bytes_to_come += bytes;
    if (arrivals_to_come == 0 && bytes_to_come == 0) arrivals_to_come = arrivals, ++phase;
  }
};

inline Barrier& BarrierAt(void* place) { return *static_cast<Barrier*>(place); }
inline void CreateBarrier(uint64_t* barrier, uint8_t arrivals) {
  BarrierAt(barrier) = {0, arrivals, arrivals, 0};
}
inline void PublishBarriers() {}
inline void Arrive(uint64_t* barrier) { BarrierAt(barrier).Count(1, 0); }
inline void ArriveExpecting(uint64_t* barrier, int bytes) { BarrierAt(barrier).Count(1, bytes); }

inline void WaitForPhase(uint64_t* barrier, uint32_t parity) {
  if (BarrierAt(barrier).arrivals == 0xff) emulator::Fail("a barrier is used before it is created");
  for (bool is_first = true; BarrierAt(barrier).phase % 2 == parity; is_first = false)
    emulator::Poll(is_first);
}

inline void WaitForSenders(uint64_t* barrier, uint32_t parity = 0) {
  emulator::ClusterBarrier();
  if (BarrierAt(barrier).phase % 2 == parity)
    emulator::Fail("a barrier did not receive the bytes that it expected");
}

// Here a map is its layout, as it stands. The copy lands at once.
inline void CopyBox(char* panel, int bytes, const TensorMap* map, int column, int row, int group,
                    uint64_t* barrier) {
  const auto& [data, dtype, groups, rows, columns, box_rows, rounds] =
      *reinterpret_cast<const TensorLayout*>(map);
  if (bytes != 128 * box_rows || (panel - SharedMemory()) % 1024 || group >= groups)
    emulator::Fail("a box does not suit its panel");
  const int width = ByteWidth(dtype);
  for (int down = 0; down < box_rows; ++down) {
    for (int byte = 0; byte < 128; byte += width) {
      const int64_t at_row = row + down, at_column = column + byte / width;
      const int64_t element = (group * rows + at_row) * columns + at_column;
      uint32_t bits = 0;
      if (at_row < rows && at_column < columns)
        __builtin_memcpy(&bits, static_cast<char*>(data) + element * width, width);
      if (rounds) bits = RoundToTf32(bits);
      __builtin_memcpy(panel + 128 * down + (byte ^ down % 8 * 16), &bits, width);
    }
  }
  BarrierAt(barrier).Count(0, -bytes);
}

template <int kCount>
void SendToBlock(int rank, float* place, const float (&values)[kCount], uint64_t* barrier) {
  const auto there = [&](void* own) {
    return emulator::SharedMemoryOf(rank) + (static_cast<char*>(own) - SharedMemory());
  };
  emulator::CheckAligned(place, sizeof(values));
  __builtin_memcpy(there(place), values, sizeof(values));
  BarrierAt(there(barrier)).Count(0, -int{sizeof(values)});
}

// Never defined: only discarded statements name them.
void PublishToWarpgroups();
void BeginWarpgroupProducts();
void CommitWarpgroupProducts();
void WaitForWarpgroupProducts();
template <DType kType, int kN, bool kDepthInner>
void MultiplyInWarpgroup(float (*c)[4], const uint32_t (&a)[4], const char* panels, int offset);

}  // namespace jaxdense::cuda
