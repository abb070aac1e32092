// The backward pass goes from each input to the windows that hold it, so it needs no atomics.
#pragma once

#include "math/portable.h"
#include "ops/pool/op.h"

namespace jaxdense::JAXDENSE_TARGET {

template <class Real>
void Pool(const PoolArgs args, Context context) {
  const Pooling p = args.pooling;
  const auto pool = [=] JAXDENSE_LAMBDA(int64_t group, int64_t point, Channels<Real> channels) {
    const Hits hits(p.windows, point);
    const View x = args.x[group], y = args.y[group] + point * p.channels,
               chosen = p.chosen[group] + point * p.channels;
    const Real share = p.shares ? p.shares[group].as<Real>()[point % p.shares.size] : 0;
    channels.ForRuns(x, [&](auto lanes, auto run, DType type) JAXDENSE_INLINE_LAMBDA {
      using V = ValuesOf<decltype(lanes)>;
      V results[decltype(run)::value], best_taps[decltype(run)::value];
      JAXDENSE_FOR_RUN(r, run) {
        results[r] = Splat<V>(p.shares ? 0 : -kInfinity<Real>);
        best_taps[r] = Splat<V>(hits.first_tap());
      }
      hits.ForEach([&](int64_t tap, int64_t source) JAXDENSE_INLINE_LAMBDA {
        JAXDENSE_FOR_RUN(r, run) {
          const V value = lanes[r].Get(View{x.data, type} + source * p.channels);
          const auto stays =
              (value <= results[r]) | (results[r] != results[r]);  // the first NaN wins
          best_taps[r] = stays ? best_taps[r] : Splat<V>(tap);
          results[r] = p.shares ? results[r] + value * share : stays ? results[r] : value;
        }
      });
      JAXDENSE_FOR_RUN(r, run) {
        lanes[r].Set(View{y.data, type}, results[r]);
        if (chosen) lanes[r].Set(ViewOf(chosen.as<Real>()), best_taps[r]);
      }
    });
  };
  ForEachPoint<Real>(context, p.groups, p.windows.points(), p.channels, 10 + 6 * p.windows.taps(),
                     pool);
}

template <class Real>
void PoolBackward(const PoolBackwardArgs args, Context context) {
  const Pooling p = args.pooling;
  const Windows holders = p.windows.Transposed();
  const auto gather = [=] JAXDENSE_LAMBDA(int64_t group, int64_t point, Channels<Real> channels) {
    const Hits hits(holders, point);
    const View dy = args.dy[group], dx = args.dx[group] + point * p.channels;
    const Real *shares = p.shares[group].as<Real>(), *chosen = p.chosen[group].as<Real>();
    channels.ForRuns(dy, [&](auto lanes, auto run, DType type) JAXDENSE_INLINE_LAMBDA {
      using V = ValuesOf<decltype(lanes)>;
      V sums[decltype(run)::value] = {};
      hits.ForEach([&](int64_t tap, int64_t output) JAXDENSE_INLINE_LAMBDA {
        const Real share = shares ? shares[output % p.shares.size] : 0;
        JAXDENSE_FOR_RUN(r, run) {
          const V gradient = lanes[r].Get(View{dy.data, type} + output * p.channels);
          sums[r] += shares ? gradient * share
                     : lanes[r].Get(ViewOf(chosen + output * p.channels)) == Real(tap) ? gradient
                                                                                       : V{};
        }
      });
      JAXDENSE_FOR_RUN(r, run) lanes[r].Set(View{dx.data, type}, sums[r]);
    });
  };
  ForEachPoint<Real>(context, p.groups, holders.points(), p.channels, 10 + 3 * holders.taps(),
                     gather);
}

void Run(const PoolArgs& args, Context context) {
  WithReal(args.pooling.real, [&](auto zero) { Pool<decltype(zero)>(args, context); });
}

void Run(const PoolBackwardArgs& args, Context context) {
  WithReal(args.pooling.real, [&](auto zero) { PoolBackward<decltype(zero)>(args, context); });
}

}  // namespace jaxdense::JAXDENSE_TARGET
