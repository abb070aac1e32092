// The direct algorithm: lanes are output channels, and each sums its own window. It suits filters
// with too few input channels to fill a product.
#pragma once

#include "ops/conv/finish.h"

namespace jaxdense::JAXDENSE_TARGET {

// A depthwise filter does too little with a value to hide the wait for the next.
inline constexpr int kPointsAhead = 8;

template <class Real>
void Direct(const ConvArgs args, Context context) {
  const Conv c = args.conv;
  ForEachStretch<Real>(
      context, c.groups, c.windows.points(), c.outputs, 10 + 4 * c.depth(),
      [=] JAXDENSE_LAMBDA(int64_t group, Range points, Channels<Real> channels) {
        const Outputs outputs(args, group);
        const View images = args.x[group], filter = args.w[group], y = args.y[group];
        ForEachWindow(
            c.windows, points, [&](int64_t point, const Hits& hits) JAXDENSE_INLINE_LAMBDA {
              channels.ForRuns(
                  images, [&](auto lanes, auto run, DType type) JAXDENSE_INLINE_LAMBDA {
                    const View x{images.data, type}, w{filter.data, type};
                    ValuesOf<decltype(lanes)> sums[decltype(run)::value] = {};
                    if (c.depthwise) {
                      int64_t farthest = 0;
                      hits.ForEach([&](int64_t tap, int64_t source) JAXDENSE_INLINE_LAMBDA {
                        JAXDENSE_FOR_RUN(r, run)
                          sums[r] += lanes[r].Get(x + source * c.inputs) *
                                     lanes[r].Get(w + tap * c.outputs);
                        farthest = Max(farthest, source);
                      });
                      JAXDENSE_FOR_RUN(r, run) {
                        lanes[r].Prefetch(x + (farthest + kPointsAhead) * c.inputs);
                        lanes[r].Prefetch(View{y.data, type} + (point + kPointsAhead) * c.outputs);
                      }
                    } else {
                      hits.ForEach([&](int64_t tap, int64_t source) JAXDENSE_INLINE_LAMBDA {
                        for (int64_t i = 0; i < c.inputs; ++i) {
                          const auto input = lanes.GetOne(x + (source * c.inputs + i));
                          JAXDENSE_FOR_RUN(r, run)
                            sums[r] += input * lanes[r].Get(w + (tap * c.inputs + i) * c.outputs);
                        }
                      });
                    }
                    JAXDENSE_FOR_RUN(r, run) outputs.Finish(lanes[r], type, point, sums[r]);
                  });
            });
      });
}

// A point here is one row of the filter, summed over one part of the outputs' lines.
template <class Real>
void DirectFilter(const ConvFilterArgs args, Context context) {
  const Conv c = args.conv;
  const WindowAxis last = c.windows.axes[kAxes - 1];
  const int64_t depth = c.depth(), lines = c.windows.points() / last.positions;
  ForEachPoint<Real>(
      context, c.groups, c.splits * depth, c.outputs, 10 + 4.0 * c.windows.points() / c.splits,
      [=] JAXDENSE_LAMBDA(int64_t group, int64_t point, Channels<Real> channels) {
        const int64_t per_tap = c.depthwise ? 1 : c.inputs, tap = point % depth / per_tap;
        const View x = args.x[group] + point % depth % per_tap, dy = args.dy[group];
        const View partial = ViewOf(c.scratch[group].as<Real>() + point * c.outputs);
        // The positions along a line at which this tap hits the input.
        const int64_t shift = tap % last.taps * last.tap_step + last.origin;
        const Range along{
            CeilDiv(Max<int64_t>(0, -shift), last.step),
            Min<int64_t>(last.positions, CeilDiv(Max<int64_t>(0, last.source - shift), last.step))};
        channels.ForEach([&](auto lanes) { lanes.Set(partial, ValuesOf<decltype(lanes)>{}); });
        const Range mine = Part(lines, c.splits, point / depth);
        for (int64_t line = mine.begin; line < mine.end && along.size() > 0; ++line) {
          const int64_t first = line * last.positions + along.begin;
          const int64_t source = c.windows.Source(c.windows.At(first), tap);
          if (source < 0) continue;
          channels.ForRuns(x, [&](auto lanes, auto run, DType type) JAXDENSE_INLINE_LAMBDA {
            ValuesOf<decltype(lanes)> sums[decltype(run)::value] = {};
            for (int64_t i = 0; i < along.size(); ++i) {
              const View input = View{x.data, type} + (source + i * last.step) * c.inputs;
              const View gradient = View{dy.data, type} + (first + i) * c.outputs;
              JAXDENSE_FOR_RUN(r, run)
                sums[r] += (c.depthwise ? lanes[r].Get(input) : lanes.GetOne(input)) *
                           lanes[r].Get(gradient);
            }
            JAXDENSE_FOR_RUN(r, run) lanes[r].Set(partial, lanes[r].Get(partial) + sums[r]);
          });
        }
      });
  SumArrays<Real>(context, c.groups, c.scratch, c.splits, depth, c.outputs, false, args.dw);
}

}  // namespace jaxdense::JAXDENSE_TARGET
