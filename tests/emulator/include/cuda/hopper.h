// Takes the place of ffi/cuda/hopper.h. Its warpgroup products read no panels.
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

inline void WaitForSenders(uint64_t* barrier) {
  emulator::ClusterBarrier();
  if (BarrierAt(barrier).phase % 2 == 0)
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

// A product is done at once, and by each warp for its own rows.
inline void PublishToWarpgroups() {}
inline void BeginWarpgroupProducts() {}
inline void CommitWarpgroupProducts() {}
inline void WaitForWarpgroupProducts() {}

struct Descriptor {
  // Only discarded statements name it.
  static Descriptor OfPanels(const char* panels, int offset, int gap = 16);
  static Descriptor OfGrid(const char* grid, int offset, int deep, int wide) {
    emulator::CheckAligned(grid + offset, 16);
    return {grid + offset, deep, wide};
  }

  // Elements k and k + 1 of the depth, at this place in the extent.
  uint32_t Pair(int place, int k, bool is_depth_inner) const {
    const auto* const matrix =
        reinterpret_cast<const uint16_t*>(first + k / 8 * deep + place / 8 * wide);
    const uint16_t* const own =
        matrix + (is_depth_inner ? place % 8 * 8 + k % 8 : k % 8 * 8 + place % 8);
    return own[0] | uint32_t{own[is_depth_inner ? 1 : 8]} << 16;
  }

  const char* first;
  int deep, wide;
};

template <DType kType, int kN, bool kDepthInner>
void MultiplyInWarpgroup(float (*c)[4], const uint32_t (&a)[4], Descriptor b, bool adds = true) {
  for (int j = 0; j < kN / 8; ++j) {
    const auto word = [&](int i) {
      const auto [k, column] = emulator::ElementOfB(2, threadIdx.x % 32, 2 * i);
      return b.Pair(8 * j + column, k, kDepthInner);
    };
    for (float& sum : c[j]) sum = adds ? sum : 0;
    MultiplyFragments<kType>(c[j], a, word(0), word(1));
  }
}

template <DType kType, int kN>
void MultiplyInWarpgroup(float (*c)[4], Descriptor a, Descriptor b, bool adds = true) {
  uint32_t words[4];
  for (int i = 0; i < 4; ++i) {
    const auto [row, k] = emulator::ElementOfA(2, threadIdx.x % 32, 2 * i);
    words[i] = a.Pair(threadIdx.x / 32 % 4 * 16 + row, k, false);
  }
  MultiplyInWarpgroup<kType, kN, false>(c, words, b, adds);
}

template <DType kType>
void MultiplyWideInWarpgroup(float (*c)[4], Descriptor a, Descriptor b);  // it reads panels

}  // namespace jaxdense::cuda
