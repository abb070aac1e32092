// The gemm algorithm: a chunk of windows is unfolded into the rows of a matrix, for a plain
// product.
#pragma once

#include "ops/conv/finish.h"

namespace jaxdense::JAXDENSE_TARGET {

// Each platform has its own of these two. Unfold writes the windows at `points` as the rows of
// `to`, and Fold adds such rows to the places that they came from.
void Unfold(const Conv& conv, View x, Range points, View to, Context context);
void Fold(const Conv& conv, View unfolded, Range points, View dx, Context context);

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
    const Factors factors = FactorsFor(c, points.size(), c.outputs, c.depth(), Matrices(unfolded),
                                       Matrices(args.w[group]));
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

template <class Real>
void GemmData(const ConvArgs& args, Context context) {
  const Conv& c = args.conv;
  SumArrays<Real>(context, c.groups, {}, 0, c.windows.images, args.y.size / c.windows.images, false,
                  args.y);
  ForEachChunk(c, c.windows.points(), [&](int64_t group, Range points, View scratch) {
    Factors factors =
        FactorsFor(c, points.size(), c.depth(), c.outputs,
                   Matrices(args.x[group] + points.begin * c.outputs), Matrices(args.w[group]));
    factors.transpose_b = true;
    Run(ProductArgs{factors, {}, {}, Matrices(scratch)}, context);
    Fold(c, scratch, points, args.y[group], context);
  });
}

template <class Real>
void GemmFilter(const ConvFilterArgs& args, Context context) {
  const Conv& c = args.conv;
  ForEachChunk(c, c.windows.points(), [&](int64_t group, Range points, View scratch) {
    const View unfolded{scratch.data, args.x.dtype};
    const View of_chunk = scratch + RoundUp(c.chunk * c.depth(), 4);
    Unfold(c, args.x[group], points, unfolded, context);
    Factors factors = FactorsFor(c, c.depth(), c.outputs, points.size(), Matrices(unfolded),
                                 Matrices(args.dy[group] + points.begin * c.outputs));
    factors.transpose_a = true;
    factors.splits = c.splits;
    factors.scratch = Matrices(of_chunk + args.dw.size);
    Run(ProductArgs{factors, {}, {}, Matrices(of_chunk)}, context);
    SumArrays<Real>(context, 1, Matrices(of_chunk), 1, c.depth(), c.outputs, points.begin > 0,
                    Matrices(args.dw[group]));
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
