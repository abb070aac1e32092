#include "cpu/activate.h"
#include "cpu/tasks.h"
#include "ops/gate/op.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

// Calls body(group, run, activated) on runs that stay in the first-level cache, where `activated`
// holds the activation of the run's x.
template <class Real, class Body>
void ForEachRun(const Gating& args, const Threads& threads, const Body& body) {
  constexpr int64_t kRun = 512;
  ForEachSpan<Real>(threads, args.groups, args.x.size, 40, [&](int64_t group, Range span) {
    alignas(kCacheLine) Real activated[kRun];
    for (int64_t index = 0; index * kRun < span.size(); ++index) {
      const Range run = Slice(span, kRun, index);
      ActivateRun<Real>(args.activation, run.size(), args.x[group] + run.begin, ViewOf(activated));
      body(group, run, activated);
    }
  });
}

}  // namespace

void Run(const GateArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    ForEachRun<Real>(args, threads, [&](int64_t group, Range run, const Real* activated) {
      const View side = args.side[group] + run.begin, y = args.y[group] + run.begin;
      ForVectors<Real>({0, run.size()}, [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
        Store(y, i, Load(activated + i, count) * Load<Real>(side, i, count), count);
      });
    });
  });
}

void Run(const GateBackwardArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    ForEachRun<Real>(args, threads, [&](int64_t group, Range run, Real* activated) {
      const View x = args.x[group] + run.begin, side = args.side[group] + run.begin,
                 dy = args.dy[group] + run.begin;
      ForVectors<Real>({0, run.size()}, [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
        const Vec<Real> incoming = Load<Real>(dy, i, count), other = Load<Real>(side, i, count);
        Store(side, i, incoming * Load(activated + i, count), count);
        Store(activated + i, incoming * other, count);
      });
      ActivateRunBackward<Real>(args.activation, run.size(), x, ViewOf(activated), x);
    });
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
