// What every generated kernel starts from. `kSpec` is defined before this is included.
#pragma once

#include <cuda/hopper.h>

#include "cuda/quad.h"
#include "math/threefry.h"
#include "ops/generated/tensor.h"

#ifdef __CUDACC__
#define JAXDENSE_ENTRY(name, blocks_at_once)                                            \
  extern "C" __global__ void __launch_bounds__(jaxdense::kSpec.threads, blocks_at_once) \
      name(const __grid_constant__ jaxdense::cuda::Buffers buffers)
#define JAXDENSE_FOR(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#else
#define JAXDENSE_ENTRY(name, blocks_at_once)                   \
  extern "C" __attribute__((visibility("default"))) void name( \
      const jaxdense::cuda::Buffers& buffers)
#define JAXDENSE_FOR(i, count) for (int i = 0; i < (count); ++i)
#endif

namespace jaxdense::cuda {

inline constexpr int kWarp = 32, kThreads = kSpec.threads;
inline constexpr DType kType = kSpec.type;
inline constexpr UpdateSpec kUpdate = kSpec.update;

// Stands for the maximum of no numbers. Unlike minus infinity it can be taken from itself.
inline constexpr float kLowest = -3.4028235e38f;

JAXDENSE_FORMULA uint32_t Group() { return kSpec.has_groups ? blockIdx.x / kSpec.blocks : 0; }
JAXDENSE_FORMULA uint32_t Block() { return blockIdx.x - Group() * kSpec.blocks; }

// The bounds let the compiler drop tests that cannot fail.
JAXDENSE_FORMULA uint32_t Thread() {
  const uint32_t thread = threadIdx.x;
  JAXDENSE_ASSUME(thread < kThreads);
  return thread;
}

JAXDENSE_FORMULA uint32_t Lane() { return Thread() % kWarp; }

template <int kIndex>
struct Number {
  static constexpr int kValue = kIndex;
};

// Calls visit(Number<i>) for each i below kEnd.
template <int kEnd, int kFirst = 0, class Visit>
JAXDENSE_FORMULA void ForNumbers(const Visit& visit) {
  if constexpr (kFirst < kEnd) {
    visit(Number<kFirst>{});
    ForNumbers<kEnd, kFirst + 1>(visit);
  }
}

template <int kCount>
struct TensorMaps {
  TensorMap maps[kCount];

  JAXDENSE_FORMULA const TensorMap* MapOf(Slot slot) const { return maps + slot.map; }
};

template <>
struct TensorMaps<0> {
  JAXDENSE_FORMULA const TensorMap* MapOf(Slot) const { return nullptr; }
};

// The kernel's argument, as ops/generated lays it out: the tensor maps, each buffer's address and,
// if there are several groups, then the bytes from one group's to the next.
struct Buffers : TensorMaps<kSpec.maps> {
  // The compiler knows that an argument's pointers are global. Were they integers, it would take
  // __cvta_global_to_generic to say so, and with that NVRTC's optimiser never ends on some kernels.
  char* words[kSpec.buffers * (kSpec.has_groups ? 2 : 1)];

  JAXDENSE_FORMULA uint64_t StrideOf(Slot slot) const {
    return kSpec.has_groups ? reinterpret_cast<uint64_t>(words[kSpec.buffers + slot.index]) : 0;
  }

  JAXDENSE_FORMULA View operator[](Slot slot) const {
    if (!slot) return {};
    return {words[slot.index] + Group() * StrideOf(slot), slot.dtype};
  }

  template <class T>
  JAXDENSE_FORMULA T* As(Slot slot) const {
    return (*this)[slot].as<T>();
  }

  // The group's place in a tensor map, which has only one if all groups share the buffer.
  JAXDENSE_FORMULA int GroupIn(Slot slot) const { return StrideOf(slot) ? Group() : 0; }

  // For the formulas of math/, which then take it for group 0.
  JAXDENSE_FORMULA Buffer AsBuffer(Slot slot) const {
    return {(*this)[slot].data, 0, 1, 1, slot.dtype};
  }
};

// Folding the step into dropout's seed here saves the launches that XLA would need for it.
JAXDENSE_FORMULA Seed AtStep(const Buffers& buffers, Slot step, Seed key) {
  return step ? FoldIn(key, *buffers.As<uint32_t>(step)) : key;
}

template <class T = float>
JAXDENSE_FORMULA T* Shared(int byte) {
  return reinterpret_cast<T*>(SharedMemory() + byte);
}

struct Add {
  JAXDENSE_FORMULA float operator()(float a, float b) const { return a + b; }
};

// One instruction, where the table's formula takes two.
JAXDENSE_FORMULA float Activate(ActivationTag<Activation::kRelu>, float x, float) {
  return MaxOrNan(x, 0);
}

struct Largest {
  JAXDENSE_FORMULA float operator()(float a, float b) const { return MaxOrNan(a, b); }
};

// Combines a value over the lanes of a warp whose numbers differ in the bits from kFirst to kEnd.
template <int kFirst, int kEnd, class Combine = Add>
JAXDENSE_FORMULA float AcrossLanes(float value, const Combine& combine = {}) {
#pragma unroll
  for (int distance = kFirst; distance < kEnd; distance *= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// The value of the first in this lane's run of kLanes. Summing the distances from that, in place of
// the values, gives a constant row its exact mean, whose error a norm would magnify.
template <int kLanes>
JAXDENSE_FORMULA float Pivot(float value) {
  return __shfl_sync(~0u, value, Lane() / kLanes * kLanes);
}

// A block's reductions take two calls with a barrier between them, which several can share. Each
// has its own `kReduction`, below kReductions.
inline constexpr int kReductions = 3;

template <int kReduction, class Combine>
JAXDENSE_FORMULA void BeginReduction(float value, const Combine& combine) {
  static_assert(kSpec.of_warps_at + 4 * kReductions * kThreads / kWarp <= kSpec.shared_bytes);
  value = AcrossLanes<1, kWarp>(value, combine);
  if (Lane() == 0)
    Shared(kSpec.of_warps_at)[kReduction * kThreads / kWarp + Thread() / kWarp] = value;
}

template <int kReduction, class Combine>
JAXDENSE_FORMULA float EndReduction(const Combine& combine) {
  const float* const of_warps = Shared(kSpec.of_warps_at) + kReduction * kThreads / kWarp;
  float value = of_warps[0];
  JAXDENSE_FOR(warp, kThreads / kWarp - 1) value = combine(value, of_warps[warp + 1]);
  return value;
}

// Ends a reduction into this block's entry of a result [blocks].
template <int kReduction, class Combine>
JAXDENSE_FORMULA void Report(View result, const Combine& combine) {
  if (Thread() == 0) result.as<float>()[Block()] = EndReduction<kReduction>(combine);
}

// Four neighbours in a row of kLength elements, which starts at `row`. Those past its end are zero.
// kInside promises that there are none.
template <int kLength, bool kInside>
JAXDENSE_FORMULA Quad<float> LoadQuad(View row, int column) {
  Quad<float> quad{};
  if (kLength % 4 == 0 && row.dtype != DType::kF64) {
    if (kInside || column < kLength) quad = LoadWhole<float>(row + column);
  } else {
    JAXDENSE_FOR(i, 4) {
      if (column + i < kLength) quad[i] = LoadOne<float>(row, column + i);
    }
  }
  return quad;
}

template <int kLength, bool kInside>
JAXDENSE_FORMULA void StoreQuad(View row, int column, const Quad<float>& quad) {
  if (kLength % 4 == 0) {
    if (kInside || column < kLength) StoreWhole(row + column, quad);
  } else {
    JAXDENSE_FOR(i, 4) {
      if (column + i < kLength) StoreOne(row, column + i, quad[i]);
    }
  }
}

}  // namespace jaxdense::cuda
