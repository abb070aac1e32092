// The activations of jax.nn and their derivatives. NaN in gives NaN out.
#pragma once

#include "common/options.h"
#include "math/platform.h"

namespace jaxdense::JAXDENSE_TARGET {

template <Activation kKind>
struct ActivationTag {};

// Calls `body` with the activation as a type, which lifts the switch out of its loops.
template <class Body>
JAXDENSE_FORMULA void WithActivation(Activation kind, const Body& body) {
  switch (kind) {
#define JAXDENSE_CASE(enumerator, ...) \
  case Activation::enumerator:         \
    return body(ActivationTag<Activation::enumerator>{});
    JAXDENSE_ACTIVATIONS(JAXDENSE_CASE)
#undef JAXDENSE_CASE
  }
}

// A function and its derivative at one point. The compiler drops the half that is not used.
template <class V>
struct Curve {
  V value, slope;
};

// Through exp(-|x|), which cannot overflow and keeps both tails accurate.
template <class V>
JAXDENSE_FORMULA Curve<V> Sigmoid(V x) {
  const V e = Exp(-Abs(x)), r = Quotient(Splat<V>(1), 1 + e);
  return {x < 0 ? e * r : r, e * r * r};
}

// The sigmoid as a factor of x. Where it nears 1, its slope is lost beside it and needs no digits.
template <class V>
JAXDENSE_FORMULA Curve<V> Gate(V x) {
#ifdef JAXDENSE_QUICK_MATH
  const V share = Quotient(1, 1 + Exp(-x));  // an overflow gives 0
  return {share, share - share * share};
#else
  return Sigmoid(x);
#endif
}

template <class V>
JAXDENSE_FORMULA V Tanh(V x) {
  const V e = Expm1(-2 * Abs(x)), minus_tanh = e / (e + 2);
  return x < 0 ? minus_tanh : -minus_tanh;
}

template <class V>
JAXDENSE_FORMULA V TanhSlope(V x) {
  return 4 * Sigmoid(2 * x).slope;
}

template <class V>
JAXDENSE_FORMULA Curve<V> Silu(V x) {
  const Curve<V> gate = Gate(x);
  return {x * gate.value, gate.value + x * gate.slope};
}

// x * tanh(softplus(x)). With e = exp(x) and n = e (e + 2), the tanh is n / (n + 2).
template <class V>
JAXDENSE_FORMULA Curve<V> Mish(V x) {
  const V capped = x > 20 ? Splat<V>(20) : x;  // past 20 the tanh is 1, in double too
  const V e = Exp(capped), n = e * (e + 2), r = Quotient(Splat<V>(1), n + 2);
  return {x * (n * r), n * r + 4 * capped * (e * r) * ((e + 1) * r)};
}

// The tanh form, as x * sigmoid(2u) with u = sqrt(2 / pi) * (x + 0.044715 x^3).
template <class V>
JAXDENSE_FORMULA Curve<V> Gelu(V x) {
  using Real = ScalarOf<V>;
  constexpr Real kLinear = 2 * 0.7978845608028654, kCubic = kLinear * 0.044715;
  const V square =
      x * x < Real(1e4) ? x * x : Splat<V>(1e4);  // saturated; the cube must not overflow
  const Curve<V> gate = Gate(x * (kLinear + kCubic * square));
  return {x * gate.value, gate.value + x * gate.slope * (kLinear + 3 * kCubic * square)};
}

template <class V>
JAXDENSE_FORMULA Curve<V> ExactGelu(V x) {
  using Real = ScalarOf<V>;
  const V share = Real(0.5) * Erfc(x * Real(-0.7071067811865476));
  return {x * share, share + x * Real(0.3989422804014327) * Exp(Real(-0.5) * x * x)};
}

// The CPU's Exp does not reach the largest numbers, but its square does, and then overflows.
template <class V>
JAXDENSE_FORMULA V ExpOfAny(V x) {
  constexpr ScalarOf<V> kCap = sizeof(ScalarOf<V>) == 8 ? 720 : 90;
  const V root = Exp((x > kCap ? Splat<V>(kCap) : x) / 2);
  return root * root;
}

// Activate gives the value at x, and ActivateBackward the gradient there.
#define JAXDENSE_DEFINE(enumerator, name, value, gradient)                                         \
  template <class V>                                                                               \
  JAXDENSE_FORMULA V Activate(ActivationTag<Activation::enumerator>, V x,                          \
                              [[maybe_unused]] ScalarOf<V> coefficient) {                          \
    return value;                                                                                  \
  }                                                                                                \
  template <class V>                                                                               \
  JAXDENSE_FORMULA V ActivateBackward(ActivationTag<Activation::enumerator>, [[maybe_unused]] V x, \
                                      V dy, [[maybe_unused]] ScalarOf<V> coefficient) {            \
    return gradient;                                                                               \
  }
JAXDENSE_ACTIVATIONS(JAXDENSE_DEFINE)
#undef JAXDENSE_DEFINE

}  // namespace jaxdense::JAXDENSE_TARGET
