// The formulas in this folder are written once, for a value V that is a SIMD vector on the CPU and
// a number in a CUDA thread. Each platform supplies, in the namespace jaxdense::JAXDENSE_TARGET:
//   ScalarOf<V>, Splat<V>, Abs, Sqrt, Exp, Expm1, Log1p, Log, Erfc, Sin, Cos and FromBits24<V>.
// `condition ? a : b` selects lane by lane.
#pragma once

#ifdef JAXDENSE_CPU_KERNEL
#include "cpu/vector_math.h"
#else
#include "cuda/scalar_math.h"
#endif

#define JAXDENSE_FOR_QUAD(i) JAXDENSE_UNROLL for (int i = 0; i < 4; ++i)

namespace jaxdense::JAXDENSE_TARGET {

template <class Real>
inline constexpr Real kInfinity = Real(__builtin_huge_val());

// a / b, for a b that is far from overflow and underflow. Generated kernels have a quicker form.
template <class V>
JAXDENSE_FORMULA V Quotient(V a, V b) {
  return a / b;
}

// Two sums that are taken in one pass.
template <class V>
struct Pair {
  V first, second;

  JAXDENSE_FORMULA Pair operator+(const Pair& other) const {
    return {first + other.first, second + other.second};
  }
};

}  // namespace jaxdense::JAXDENSE_TARGET
