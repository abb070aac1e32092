// Kernels whose channels are independent are written once, whole, in an op's kernel.h:
//
//   ForEachPoint<Real>(context, groups, points, channel_count, instructions_for_a_vector,
//                      [=] JAXDENSE_LAMBDA(int64_t group, int64_t point, Channels<Real> channels) {
//     ...  // once for the point
//     channels.ForEach([&](auto lanes) { lanes.Set(y, 2 * lanes.Get(x)); });
//   });
//
// `lanes` is a vector of channels on the CPU, and one channel on CUDA. Views point at channel 0.
// GetOne broadcasts that element, and GetShifted reads neighbouring channels, with zeros outside.
//
// channels.ForEach(lead, body) calls body(lanes, lead), so that in the usual case the type of that
// view is a constant to the compiler. channels.ForRuns(lead, body) calls body(lanes, run, type)
// with such a type, on lanes[0] to lanes[run - 1] at once, so that they share an inner loop.
//
// ForEachStretch is ForEachPoint with a Range of points: many on the CPU, and one on CUDA.
// ForEachTask(context, tasks, cost, body) calls body(task, context) for independent chains of
// kernels. On the CPU each of several stays on one core, and so in its cache.
#pragma once

#ifdef JAXDENSE_CPU_KERNEL
#include "cpu/portable.h"
#else
#include "cuda/portable.h"
#endif
#include "math/platform.h"

#define JAXDENSE_FOR_RUN(i, run) JAXDENSE_UNROLL for (int i = 0; i < decltype(run)::value; ++i)

namespace jaxdense::JAXDENSE_TARGET {

template <class Lanes>
using ValuesOf = typename Lanes::V;

template <class Real, class Body>
struct PointByPoint {
  Body body;

  JAXDENSE_FORMULA void operator()(int64_t group, Range points, Channels<Real> channels) const {
    for (int64_t i = 0; i < points.size(); ++i) body(group, points.begin + i, channels);
  }
};

template <class Real, class Body>
void ForEachPoint(Context context, int64_t groups, int64_t points, int64_t channels, double cost,
                  const Body& body) {
  ForEachStretch<Real>(context, groups, points, channels, cost, PointByPoint<Real, Body>{body});
}

}  // namespace jaxdense::JAXDENSE_TARGET
