// The backward pass goes from each input to the windows that hold it, so it needs no atomics.
#pragma once

#include "math/portable.h"
#include "ops/pool/op.h"

namespace jaxdense::JAXDENSE_TARGET {

template <class Real, bool kMean>
void Pool(const PoolArgs args, Context context) {
  const Pooling p = args.pooling;
  const auto pool = [=] JAXDENSE_LAMBDA(int64_t group, Range points, Channels<Real> channels) {
    const View x = args.x[group], y = args.y[group];
    Real *const shares = p.shares[group].as<Real>(), *const chosen = p.chosen[group].as<Real>();
    ForEachWindow(p.windows, points, [&](int64_t point, const Hits& hits) JAXDENSE_INLINE_LAMBDA {
      const Real share = kMean ? shares[point % p.shares.size] : 0;
      channels.ForRuns(x, [&](auto lanes, auto run, DType type) JAXDENSE_INLINE_LAMBDA {
        using V = ValuesOf<decltype(lanes)>;
        V results[decltype(run)::value], best_taps[decltype(run)::value];
        JAXDENSE_FOR_RUN(r, run) {
          results[r] = Splat<V>(kMean ? 0 : -kInfinity<Real>);
          best_taps[r] = Splat<V>(hits.first_tap());
        }
        hits.ForEach([&](int64_t tap, int64_t source) JAXDENSE_INLINE_LAMBDA {
          JAXDENSE_FOR_RUN(r, run) {
            const V value = lanes[r].Get(View{x.data, type} + source * p.channels);
            const auto stays = (value <= results[r]) | (results[r] != results[r]);  // NaN wins
            best_taps[r] = stays ? best_taps[r] : Splat<V>(tap);
            results[r] = kMean ? results[r] + value * share : stays ? results[r] : value;
          }
        });
        JAXDENSE_FOR_RUN(r, run) {
          lanes[r].Set(View{y.data, type} + point * p.channels, results[r]);
          if (!kMean && chosen) lanes[r].Set(ViewOf(chosen + point * p.channels), best_taps[r]);
        }
      });
    });
  };
  ForEachStretch<Real>(context, p.groups, p.windows.points(), p.channels, 10 + 6 * p.windows.taps(),
                       pool);
}

template <class Real, bool kMean>
void Pool(const PoolBackwardArgs args, Context context) {
  const Pooling p = args.pooling;
  const Windows holders = p.windows.Transposed();
  const auto gather = [=] JAXDENSE_LAMBDA(int64_t group, Range points, Channels<Real> channels) {
    const View dy = args.dy[group], dx = args.dx[group];
    const Real *shares = p.shares[group].as<Real>(), *chosen = p.chosen[group].as<Real>();
    ForEachWindow(holders, points, [&](int64_t point, const Hits& hits) JAXDENSE_INLINE_LAMBDA {
      channels.ForRuns(dy, [&](auto lanes, auto run, DType type) JAXDENSE_INLINE_LAMBDA {
        using V = ValuesOf<decltype(lanes)>;
        V sums[decltype(run)::value] = {};
        hits.ForEach([&](int64_t tap, int64_t output) JAXDENSE_INLINE_LAMBDA {
          const Real share = kMean ? shares[output % p.shares.size] : 0;
          JAXDENSE_FOR_RUN(r, run) {
            const V gradient = lanes[r].Get(View{dy.data, type} + output * p.channels);
            sums[r] += kMean ? gradient * share
                       : lanes[r].Get(ViewOf(chosen + output * p.channels)) == Real(tap) ? gradient
                                                                                         : V{};
          }
        });
        JAXDENSE_FOR_RUN(r, run) lanes[r].Set(View{dx.data, type} + point * p.channels, sums[r]);
      });
    });
  };
  ForEachStretch<Real>(context, p.groups, holders.points(), p.channels, 10 + 3 * holders.taps(),
                       gather);
}

template <class Args>
void PoolAny(const Args& args, Context context) {
  WithReal(args.pooling.real, [&](auto zero) {
    using Real = decltype(zero);
    args.pooling.shares ? Pool<Real, true>(args, context) : Pool<Real, false>(args, context);
  });
}

void Run(const PoolArgs& args, Context context) { PoolAny(args, context); }
void Run(const PoolBackwardArgs& args, Context context) { PoolAny(args, context); }

}  // namespace jaxdense::JAXDENSE_TARGET
