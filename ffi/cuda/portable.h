// CUDA's side of a kernel that is written once for both platforms; see math/portable.h.
// Neighbouring threads take neighbouring channels of one point, so their loads are contiguous.
#pragma once

#include <type_traits>

#include "cuda/launch.h"
#include "cuda/quad.h"

#define JAXDENSE_LAMBDA __device__

namespace jaxdense::cuda {

using Context = cudaStream_t;

template <class Real>
struct Lane {
  using V = Real;
  int64_t first, step = 0;

  JAXDENSE_FORMULA Lane operator[](int i) const { return {first + i * step}; }
  JAXDENSE_FORMULA V Get(View from) const { return LoadOne<Real>(from, first); }
  JAXDENSE_FORMULA void Set(View to, V value) const { StoreOne(to, first, value); }
  JAXDENSE_FORMULA void Prefetch(View) const {}  // other warps fill the wait
  static JAXDENSE_FORMULA V GetOne(View from) { return LoadOne<Real>(from, 0); }

  JAXDENSE_FORMULA V GetShifted(View from, int64_t shift, int64_t channels) const {
    return first + shift >= 0 && first + shift < channels ? Get(from + shift) : 0;
  }
};

template <class Real>
struct Channels {
  int64_t first, end = first + 1, step = 1;

  template <class Body>
  JAXDENSE_FORMULA void ForEach(const Body& body) const {
#pragma unroll 1
    for (int64_t channel = first; channel < end; channel += step) body(Lane<Real>{channel});
  }

  template <class Body>
  JAXDENSE_FORMULA void ForEach(View lead, const Body& body) const {
    ForEach([&](auto lane) { body(lane, lead); });
  }

  template <class Body>
  JAXDENSE_FORMULA void ForRuns(View lead, const Body& body) const {
    constexpr int kRun = 4;
    int64_t channel = first;
#pragma unroll 1
    for (; lead.dtype == kTypeOf<Real> && channel + (kRun - 1) * step < end; channel += kRun * step)
      body(Lane<Real>{channel, step}, std::integral_constant<int, kRun>{}, kTypeOf<Real>);
    Channels{channel, end, step}.ForEach(
        [&](auto lane) { body(lane, std::integral_constant<int, 1>{}, lead.dtype); });
  }
};

template <class Real, class Body>
struct AtPoints {
  Body body;
  int64_t channels, threads;

  JAXDENSE_FORMULA void operator()(int64_t group, int64_t item) const {
    const int64_t point = item / threads;
    body(group, Range{point, point + 1}, Channels<Real>{item % threads, channels, threads});
  }
};

template <class Body>
void ForEachTask(Context stream, int64_t tasks, double, const Body& body) {
  for (int64_t task = 0; task < tasks; ++task) body(task, stream);
}

template <class Real, class Body>
void ForEachStretch(Context stream, int64_t groups, int64_t points, int64_t channels, double,
                    const Body& body) {
  // Up to eight channels share a point's index arithmetic, while that leaves the GPU enough
  // threads.
  const int64_t each = Max<int64_t>(1, Min<int64_t>(8, groups * points * channels >> 16));
  const int64_t threads = Min(channels, RoundUp(CeilDiv(channels, each), 8));
  LaunchItems(AtPoints<Real, Body>{body, channels, threads}, groups, points * threads, stream);
}

}  // namespace jaxdense::cuda
