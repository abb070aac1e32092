// alpha * a + beta * b, where any part may be absent.
#pragma once

#include "math/platform.h"
#include "ops/combine/op.h"

namespace jaxdense::JAXDENSE_TARGET {

template <class Real>
struct Combination {
  bool has_a, has_b, has_alpha;
  Real alpha, beta;

  JAXDENSE_FORMULA Combination(const CombineArgs& args, int64_t group)
      : has_a(args.a),
        has_b(args.b),
        has_alpha(args.alpha),
        alpha(ScalarOr<Real>(args.alpha, group, 1)),
        beta(ScalarOr<Real>(args.beta, group, 1)) {}

  template <class V>
  JAXDENSE_FORMULA V Apply(V a, V b) const {
    // A plain cast does no arithmetic, which would flush subnormal numbers.
    const V first = !has_a ? Splat<V>(alpha) : has_alpha ? alpha * a : a;
    return has_b ? first + beta * b : first;
  }
};

}  // namespace jaxdense::JAXDENSE_TARGET
