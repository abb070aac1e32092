#include "cpu/tasks.h"
#include "math/combine.h"

namespace jaxdense::JAXDENSE_TARGET {

void Run(const CombineArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    ForEachSpan<Real>(threads, args.groups, args.y.size, 8, [&](int64_t group, Range span) {
      const Combination<Real> combination(args, group);
      const View a = args.a[group], b = args.b[group], y = args.y[group];
      ForVectors<Real>(span, [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
        Store(y, i,
              combination.Apply(a ? Load<Real>(a, i, count) : Vec<Real>{},
                                b ? Load<Real>(b, i, count) : Vec<Real>{}),
              count);
      });
    });
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
