// The backward pass goes from each input to the windows that hold it, so it needs no atomics.
#pragma once

#include "math/portable.h"
#include "ops/pool/op.h"

namespace jaxdense::JAXDENSE_TARGET {

template <class Real>
void Pool(const PoolArgs args, Context context) {
  const Pooling p = args.pooling;
  ForEachPoint<Real>(
      context, p.groups, p.windows.points(), p.channels, 10 + 6 * p.windows.taps(),
      [=] JAXDENSE_LAMBDA(int64_t group, int64_t point, Channels<Real> channels) {
        const Hits hits(p.windows, point);
        const View x = args.x[group], y = args.y[group] + point * p.channels,
                   chosen = p.chosen[group] + point * p.channels;
        const Real share = p.shares ? p.shares[group].as<Real>()[point % p.shares.size] : 0;
        channels.ForEach([&](auto lanes) JAXDENSE_INLINE_LAMBDA {
          using V = ValuesOf<decltype(lanes)>;
          V result = Splat<V>(p.shares ? 0 : -kInfinity<Real>),
            best_tap = Splat<V>(hits.first_tap());
          hits.ForEach([&](int64_t tap, int64_t source) JAXDENSE_INLINE_LAMBDA {
            const V value = lanes.Get(x + source * p.channels);
            if (p.shares) {
              result += value;
            } else {
              const auto stays = (value <= result) | (result != result);  // the first NaN wins
              best_tap = stays ? best_tap : Splat<V>(tap);
              result = stays ? result : value;
            }
          });
          lanes.Set(y, p.shares ? result * share : result);
          if (chosen) lanes.Set(chosen, best_tap);
        });
      });
}

template <class Real>
void PoolBackward(const PoolBackwardArgs args, Context context) {
  const Pooling p = args.pooling;
  const Windows holders = p.windows.Transposed();
  ForEachPoint<Real>(
      context, p.groups, holders.points(), p.channels, 10 + 3 * holders.taps(),
      [=] JAXDENSE_LAMBDA(int64_t group, int64_t point, Channels<Real> channels) {
        const Hits hits(holders, point);
        const View dy = args.dy[group], chosen = p.chosen[group],
                   dx = args.dx[group] + point * p.channels;
        const Real* shares = p.shares[group].as<Real>();
        const int64_t first_output = point / (holders.points() / holders.images) * p.shares.size;
        channels.ForEach([&](auto lanes) JAXDENSE_INLINE_LAMBDA {
          using V = ValuesOf<decltype(lanes)>;
          V sum{};
          hits.ForEach([&](int64_t tap, int64_t output) JAXDENSE_INLINE_LAMBDA {
            const V gradient = lanes.Get(dy + output * p.channels);
            if (shares) {
              sum += gradient * shares[output - first_output];
            } else {
              sum += lanes.Get(chosen + output * p.channels) == Real(tap) ? gradient : V{};
            }
          });
          lanes.Set(dx, sum);
        });
      });
}

void Run(const PoolArgs& args, Context context) {
  WithReal(args.pooling.real, [&](auto zero) { Pool<decltype(zero)>(args, context); });
}

void Run(const PoolBackwardArgs& args, Context context) {
  WithReal(args.pooling.real, [&](auto zero) { PoolBackward<decltype(zero)>(args, context); });
}

}  // namespace jaxdense::JAXDENSE_TARGET
