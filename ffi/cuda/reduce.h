// Reductions in a fixed order: no atomics, so every run gives the same bits.
#pragma once

#include <cuda/ptx.h>

#include "cuda/launch.h"
#include "math/platform.h"

namespace jaxdense::cuda {

struct Add {
  template <class T>
  JAXDENSE_FORMULA T operator()(T a, T b) const {
    return a + b;
  }
};

struct Largest {
  template <class T>
  JAXDENSE_FORMULA T operator()(T a, T b) const {
    return Max(a, b);
  }
};

// Room for two values from each warp of the largest block.
inline constexpr int kReduceBytes = kWarp * sizeof(Pair<double>);

template <class Real>
JAXDENSE_FORMULA Real FromOtherLane(Real value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

template <class Real>
JAXDENSE_FORMULA Pair<Real> FromOtherLane(Pair<Real> pair, int distance) {
  return {FromOtherLane(pair.first, distance), FromOtherLane(pair.second, distance)};
}

// Combines `value` over each run of `size` threads, a power of two, and gives all of them the
// result. Every thread of the block must call it. It uses kReduceBytes of shared memory.
template <class Real, class Combine>
JAXDENSE_FORMULA Real ReduceAcross(int size, Real value, const Combine& combine) {
  for (int distance = Min(size, kWarp) / 2; distance > 0; distance /= 2) {
    value = combine(value, FromOtherLane(value, distance));
  }
  if (size <= kWarp) return value;
  Real* const of_warps = reinterpret_cast<Real*>(SharedMemory());
  __syncthreads();  // the last reduction's readers are done
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  const int first = (threadIdx.x & ~(size - 1)) / kWarp;
  value = of_warps[first];
  for (int warp = 1; warp < size / kWarp; ++warp) value = combine(value, of_warps[first + warp]);
  return value;
}

// Calls use(load(i)) for every `step`th i of `range`, in order. It starts several loads before it
// waits for the first, which the compiler does not do for loads that hold a branch.
template <class Load, class Use>
JAXDENSE_FORMULA void ForLoaded(Range range, int step, const Load& load, const Use& use) {
#pragma unroll 1
  for (int64_t first = range.begin; first < range.end; first += 4 * step) {
    decltype(load(first)) loaded[4] = {};
    JAXDENSE_FOR_QUAD(i) {
      if (first + i * step < range.end) loaded[i] = load(first + i * step);
    }
    JAXDENSE_FOR_QUAD(i) {
      if (first + i * step < range.end) use(loaded[i]);
    }
  }
}

// Merges the totals of threads `width` apart into the first `width` threads of a block of kThreads,
// through one Partial of shared memory for each thread.
template <class Partial>
JAXDENSE_FORMULA void MergeDown(Partial& total, unsigned width) {
  Partial* const partials = reinterpret_cast<Partial*>(SharedMemory());
#pragma unroll 1
  for (unsigned half = kThreads / 2; half >= width; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) partials[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x < half) total.Merge(partials[threadIdx.x + half]);
  }
}

// A block reduces a strip of columns over some rows. Neighbouring threads read neighbouring
// columns, and the rest of the block takes every so-manyth row.
struct ColumnStrips {
  int width;
  int64_t count;

  // A sector of 32 bytes at least, and more where the rows are too few to occupy the block.
  ColumnStrips(int64_t rows, int64_t columns) : width(1) {
    while (width < columns && (width < 8 || (width < kThreads && kThreads / width * 4 > rows)))
      width *= 2;
    count = CeilDiv(columns, width);
  }

  template <class Partial>
  Grid GridFor(int64_t problems) const {
    return {problems * count, kThreads, kThreads * sizeof(Partial)};
  }

  // Merges load(row, column) over `rows` with Partial::Merge, and calls finish(column, total).
  template <class Partial, class Load, class Finish>
  JAXDENSE_FORMULA void Reduce(int64_t strip, Range rows, int64_t columns, const Load& load,
                               const Finish& finish) const {
    const int64_t column = strip * width + threadIdx.x % width;
    Partial total{};
    if (column < columns) {
      ForLoaded(
          {rows.begin + threadIdx.x / width, rows.end}, kThreads / width,
          [&](int64_t row) { return load(row, column); },
          [&](const Partial& partial) { total.Merge(partial); });
    }
    MergeDown(total, width);
    if (threadIdx.x < static_cast<unsigned>(width) && column < columns) finish(column, total);
  }
};

}  // namespace jaxdense::cuda
