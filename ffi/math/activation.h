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
    case Activation::kIdentity:
      return body(ActivationTag<Activation::kIdentity>{});
    case Activation::kRelu:
      return body(ActivationTag<Activation::kRelu>{});
    case Activation::kLeakyRelu:
      return body(ActivationTag<Activation::kLeakyRelu>{});
    case Activation::kSigmoid:
      return body(ActivationTag<Activation::kSigmoid>{});
    case Activation::kTanh:
      return body(ActivationTag<Activation::kTanh>{});
    case Activation::kSilu:
      return body(ActivationTag<Activation::kSilu>{});
    case Activation::kMish:
      return body(ActivationTag<Activation::kMish>{});
    case Activation::kGelu:
      return body(ActivationTag<Activation::kGelu>{});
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
  const V e = Exp(-Abs(x)), r = 1 / (1 + e);
  return {x < 0 ? e * r : r, e * r * r};
}

template <class V>
JAXDENSE_FORMULA V Tanh(V x) {
  const V e = Expm1(-2 * Abs(x)), minus_tanh = e / (e + 2);
  return x < 0 ? minus_tanh : -minus_tanh;
}

// x * tanh(softplus(x)). With e = exp(x) and n = e (e + 2), the tanh is n / (n + 2).
template <class V>
JAXDENSE_FORMULA Curve<V> Mish(V x) {
  const V capped = x > 20 ? Splat<V>(20) : x;  // past 20 the tanh is 1, in double too
  const V e = Exp(capped), n = e * (e + 2), r = 1 / (n + 2);
  return {x * (n * r), n * r + 4 * capped * (e * r) * ((e + 1) * r)};
}

// The tanh form, as x * sigmoid(2u) with u = sqrt(2 / pi) * (x + 0.044715 x^3).
template <class V>
JAXDENSE_FORMULA Curve<V> Gelu(V x) {
  using Real = ScalarOf<V>;
  constexpr Real kLinear = 2 * 0.7978845608028654, kCubic = kLinear * 0.044715;
  const V square = Abs(x) > 100 ? Splat<V>(1e4) : x * x;  // saturated; the cube must not overflow
  const Curve<V> gate = Sigmoid(x * (kLinear + kCubic * square));
  return {x * gate.value, gate.value + x * gate.slope * (kLinear + 3 * kCubic * square)};
}

template <Activation kKind, class V>
JAXDENSE_FORMULA Curve<V> SmoothActivation(V x) {
  if constexpr (kKind == Activation::kSigmoid) {
    return Sigmoid(x);
  } else if constexpr (kKind == Activation::kTanh) {
    return {Tanh(x), 4 * Sigmoid(2 * x).slope};
  } else if constexpr (kKind == Activation::kSilu) {
    const Curve<V> gate = Sigmoid(x);
    return {x * gate.value, gate.value + x * gate.slope};
  } else if constexpr (kKind == Activation::kMish) {
    return Mish(x);
  } else {
    return Gelu(x);
  }
}

template <Activation kKind, class V>
JAXDENSE_FORMULA V Activate(ActivationTag<kKind>, V x, ScalarOf<V> negative_slope) {
  if constexpr (kKind == Activation::kIdentity) {
    return x;
  } else if constexpr (kKind == Activation::kRelu) {
    return x < 0 ? V{} : x;
  } else if constexpr (kKind == Activation::kLeakyRelu) {
    return x >= 0 ? x : x * negative_slope;
  } else {
    return SmoothActivation<kKind>(x).value;
  }
}

// The gradient at the input x, given the gradient dy at the output.
template <Activation kKind, class V>
JAXDENSE_FORMULA V ActivateBackward(ActivationTag<kKind>, V x, V dy, ScalarOf<V> negative_slope) {
  if constexpr (kKind == Activation::kIdentity) {
    return dy;
  } else if constexpr (kKind == Activation::kRelu) {
    return x > 0 ? dy : V{};
  } else if constexpr (kKind == Activation::kLeakyRelu) {
    return x >= 0 ? dy : dy * negative_slope;
  } else {
    return dy * SmoothActivation<kKind>(x).slope;
  }
}

}  // namespace jaxdense::JAXDENSE_TARGET
