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
// channels.ForRuns(lead, body) calls body(lanes, run, type) on lanes[0] to lanes[run - 1] at once,
// so that they share an inner loop. `type` is lead's, and in the usual case a constant to the
// compiler.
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

}  // namespace jaxdense::JAXDENSE_TARGET
