// The rule of the `finite` op.
#pragma once

#include "math/optimizer.h"
#include "ops/finite/op.h"

namespace jaxdense::JAXDENSE_TARGET {

// |x|, with infinity for NaN so that a maximum cannot lose it.
template <class V>
JAXDENSE_FORMULA V Magnitude(V x) {
  return x == x ? Abs(x) : Splat<V>(kInfinity<ScalarOf<V>>);
}

// `largest` holds each array's largest magnitude.
template <class Real>
JAXDENSE_FORMULA bool AllFinite(const FiniteArgs& args, int64_t group, const Real* largest) {
  const Real limit =
      args.limit ? ScalarAt<Real>(args.limit[group]) : GradientLimit(args.optimizer, group);
  bool finite = true;
  for (int i = 0; i < args.pairs; ++i)
    finite &= largest[2 * i] * largest[2 * i + 1] * Real(args.pair_rows[i]) < limit;
  for (int i = 2 * args.pairs; i < args.count; ++i)
    finite &= largest[i] < (i < args.gradients ? limit : kInfinity<Real>);
  return finite;
}

}  // namespace jaxdense::JAXDENSE_TARGET
