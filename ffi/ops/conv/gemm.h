// The gemm algorithm: a chunk of windows is unfolded into the rows of a matrix, for a plain
// product.
#pragma once

#include "ops/conv/finish.h"

namespace jaxdense::JAXDENSE_TARGET {

// Writes the windows at `points` as the rows of `to`. Each platform has its own.
void Unfold(const Conv& conv, View x, Range points, View to, Context context);

// Calls body(group, points, scratch) for each chunk.
template <class Body>
void ForEachChunk(const Conv& c, int64_t total, const Body& body) {
  for (int64_t group = 0; group < c.groups; ++group) {
    for (int64_t i = 0; i < CeilDiv(total, c.chunk); ++i)
      body(group, Slice(total, c.chunk, i), c.scratch[group]);
  }
}

inline void Gemm(const ConvArgs& args, Context context) {
  const Conv& c = args.conv;
  ForEachChunk(c, c.windows.points(), [&](int64_t group, Range points, View scratch) {
    const View unfolded{scratch.data, args.x.dtype};
    const int64_t offset = points.begin * c.outputs;
    Unfold(c, args.x[group], points, unfolded, context);
    const Factors factors{1,
                          points.size(),
                          c.outputs,
                          c.depth(),
                          Matrices(unfolded),
                          Matrices(args.w[group]),
                          false,
                          false,
                          c.exact,
                          c.real,
                          1};
    Run(ProductArgs{factors, Matrices(args.bias[group]), args.activation,
                    Matrices(args.y[group] + offset), Matrices(args.z[group] + offset)},
        context);
  });
}

// The input points that the windows at `points` can reach: whole slabs along the first real axis.
inline Range Reach(const Windows& windows, Range points) {
  int axis = 0;
  while (axis < kAxes - 1 && windows.axes[axis].source == 1 && windows.axes[axis].positions == 1)
    ++axis;
  const WindowAxis& a = windows.axes[axis];
  const auto bound = [&](int64_t point, int64_t extent) {
    const Window window = windows.At(point);
    const int64_t place = int64_t{window.at[axis]} * a.step + a.origin + extent;
    const int64_t slab = windows.source_points() / windows.images / a.source;
    return (window.image * a.source + Min<int64_t>(a.source, Max<int64_t>(0, place))) * slab;
  };
  return {bound(points.begin, 0), bound(points.end - 1, (a.taps - 1) * a.tap_step + 1)};
}

// Adds the gradients of the windows at `points` to dx. Each input gathers its own, without atomics.
template <class Real>
void Fold(const Conv c, View unfolded, Range points, View dx, Context context) {
  const Windows holders = c.windows.Transposed();
  const Range reach = Reach(c.windows, points);
  if (reach.size() <= 0) return;
  const int64_t depth = c.depth();
  ForEachPoint<Real>(context, 1, reach.size(), c.inputs, 40 + 2 * holders.taps(),
                     [=] JAXDENSE_LAMBDA(int64_t, int64_t index, Channels<Real> channels) {
                       const Hits hits(holders, reach.begin + index);
                       const View total = dx + (reach.begin + index) * c.inputs;
                       channels.ForEach([&](auto lanes) JAXDENSE_INLINE_LAMBDA {
                         auto sum = lanes.Get(total);
                         hits.ForEach([&](int64_t tap, int64_t point) JAXDENSE_INLINE_LAMBDA {
                           if (point < points.begin || point >= points.end) return;
                           sum +=
                               lanes.Get(ViewOf(unfolded.as<Real>() +
                                                (point - points.begin) * depth + tap * c.inputs));
                         });
                         lanes.Set(total, sum);
                       });
                     });
}

template <class Real>
void GemmData(const ConvArgs& args, Context context) {
  const Conv& c = args.conv;
  SumArrays<Real>(context, c.groups, {}, 0, c.windows.images, args.y.size / c.windows.images, false,
                  args.y);
  ForEachChunk(c, c.windows.points(), [&](int64_t group, Range points, View scratch) {
    const Factors factors{1,
                          points.size(),
                          c.depth(),
                          c.outputs,
                          Matrices(args.x[group] + points.begin * c.outputs),
                          Matrices(args.w[group]),
                          false,
                          true,
                          c.exact,
                          c.real,
                          1};
    Run(ProductArgs{factors, {}, {}, Matrices(scratch)}, context);
    Fold<Real>(c, scratch, points, args.y[group], context);
  });
}

template <class Real>
void GemmFilter(const ConvFilterArgs& args, Context context) {
  const Conv& c = args.conv;
  ForEachChunk(c, c.windows.points(), [&](int64_t group, Range points, View scratch) {
    const View unfolded{scratch.data, args.x.dtype},
        of_chunk = scratch + RoundUp(c.chunk * c.depth(), 4);
    Unfold(c, args.x[group], points, unfolded, context);
    const Factors factors{1,
                          c.depth(),
                          c.outputs,
                          points.size(),
                          Matrices(unfolded),
                          Matrices(args.dy[group] + points.begin * c.outputs),
                          true,
                          false,
                          c.exact,
                          c.real,
                          c.splits,
                          Matrices(of_chunk + args.dw.size)};
    Run(ProductArgs{factors, {}, {}, Matrices(of_chunk)}, context);
    SumArrays<Real>(context, 1, Matrices(of_chunk), 1, c.depth(), c.outputs, points.begin > 0,
                    Matrices(args.dw[group]));
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
