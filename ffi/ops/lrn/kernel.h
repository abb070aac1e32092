#pragma once

#include "math/portable.h"
#include "ops/lrn/op.h"

namespace jaxdense::JAXDENSE_TARGET {

template <class Real>
void Respond(const LrnArgs args, Context context) {
  const Lrn n = args.lrn;
  ForEachPoint<Real>(
      context, n.groups, n.rows, n.columns, 60 + 4 * (n.before + n.after),
      [=] JAXDENSE_LAMBDA(int64_t group, int64_t row, Channels<Real> channels) {
        const int64_t offset = row * n.columns;
        const View x = n.x[group] + offset, y = args.y[group] + offset;
        const View scales = n.scale[group] + offset, ratios = n.ratio[group] + offset;
        channels.ForEach([&](auto lanes) {
          using V = ValuesOf<decltype(lanes)>;
          V squares{};
          for (int64_t shift = -n.before; shift <= n.after; ++shift) {
            const V neighbour = lanes.GetShifted(x, shift, n.columns);
            squares += neighbour * neighbour;
          }
          const V base = Real(n.k) + Real(n.alpha_over_size) * squares;
          const V scale = Exp(Real(-n.beta) * Log(base)), result = lanes.Get(x) * scale;
          lanes.Set(y, result);
          if (!scales) return;
          lanes.Set(scales, scale);
          lanes.Set(ratios, result / base);
        });
      });
}

// dx = dy * scale - 2 * alpha / size * beta * x * sum(dy * ratio), over the windows that hold x.
template <class Real>
void RespondBackward(const LrnBackwardArgs args, Context context) {
  const Lrn n = args.lrn;
  ForEachPoint<Real>(
      context, n.groups, n.rows, n.columns, 20 + 6 * (n.before + n.after),
      [=] JAXDENSE_LAMBDA(int64_t group, int64_t row, Channels<Real> channels) {
        const int64_t offset = row * n.columns;
        const View x = n.x[group] + offset;
        const View dy = args.dy[group] + offset;
        const View dx = args.dx[group] + offset;
        const View scales = n.scale[group] + offset, ratios = n.ratio[group] + offset;
        channels.ForEach([&](auto lanes) {
          ValuesOf<decltype(lanes)> sum{};
          for (int64_t shift = -n.after; shift <= n.before; ++shift) {
            sum +=
                lanes.GetShifted(dy, shift, n.columns) * lanes.GetShifted(ratios, shift, n.columns);
          }
          lanes.Set(dx, lanes.Get(dy) * lanes.Get(scales) -
                            Real(2 * n.alpha_over_size * n.beta) * lanes.Get(x) * sum);
        });
      });
}

void Run(const LrnArgs& args, Context context) {
  WithReal(args.lrn.real, [&](auto zero) { Respond<decltype(zero)>(args, context); });
}

void Run(const LrnBackwardArgs& args, Context context) {
  WithReal(args.lrn.real, [&](auto zero) { RespondBackward<decltype(zero)>(args, context); });
}

}  // namespace jaxdense::JAXDENSE_TARGET
