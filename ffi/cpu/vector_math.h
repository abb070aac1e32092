// Elementary functions of vectors: the CPU's side of math/platform.h. Each series is cut where its
// next term falls under half a unit in the last place; the results are within 4 such units.
#pragma once

#include "cpu/simd.h"

namespace jaxdense::JAXDENSE_TARGET {

JAXDENSE_INLINE float Abs(float x) { return __builtin_fabsf(x); }
JAXDENSE_INLINE double Abs(double x) { return __builtin_fabs(x); }
JAXDENSE_INLINE float Sqrt(float x) { return __builtin_sqrtf(x); }
JAXDENSE_INLINE double Sqrt(double x) { return __builtin_sqrt(x); }
JAXDENSE_INLINE float Floor(float x) { return __builtin_floorf(x); }
JAXDENSE_INLINE double Floor(double x) { return __builtin_floor(x); }
JAXDENSE_INLINE float Fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
JAXDENSE_INLINE double Fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
JAXDENSE_INLINE float Log(float x) { return __builtin_logf(x); }
JAXDENSE_INLINE double Log(double x) { return __builtin_log(x); }
JAXDENSE_INLINE float Log1p(float x) { return __builtin_log1pf(x); }
JAXDENSE_INLINE double Log1p(double x) { return __builtin_log1p(x); }
JAXDENSE_INLINE float Expm1(float x) { return __builtin_expm1f(x); }
JAXDENSE_INLINE double Expm1(double x) { return __builtin_expm1(x); }

template <class V>
inline constexpr bool kIsDouble = sizeof(ScalarOf<V>) == 8;
template <class V>
using BitsOf = LanesOf<std::conditional_t<kIsDouble<V>, uint64_t, uint32_t>, ScalarOf<V>>;

template <class V>
JAXDENSE_INLINE V Abs(V x) {
  return (V)((BitsOf<V>)x & ~(BitsOf<V>)Splat<V>(-0.0));
}

template <class V>
JAXDENSE_INLINE V Sqrt(V x) {
#if defined(__AVX512F__)
  return kIsDouble<V> ? (V)_mm512_sqrt_pd((__m512d)x) : (V)_mm512_sqrt_ps((__m512)x);
#elif defined(__AVX2__) && JAXDENSE_VECTOR_BYTES == 32
  return kIsDouble<V> ? (V)_mm256_sqrt_pd((__m256d)x) : (V)_mm256_sqrt_ps((__m256)x);
#else
  for (int i = 0; i < kLanes<ScalarOf<V>>; ++i) x[i] = Sqrt(ScalarOf<V>(x[i]));
  return x;
#endif
}

template <class V>
JAXDENSE_INLINE V FromBits24(LanesOf<uint32_t, ScalarOf<V>> bits) {
  return __builtin_convertvector((LanesOf<int32_t, ScalarOf<V>>)bits, V);
}

// 1/n! + r/(n+1)! + ... up to the term of kLast.
template <int kN, int kLast, class V>
JAXDENSE_INLINE V ExpSeries(V r, double inverse_factorial) {
  if constexpr (kN == kLast) {
    return Splat<V>(inverse_factorial);
  } else {
    return ScalarOf<V>(inverse_factorial) +
           r * ExpSeries<kN + 1, kLast>(r, inverse_factorial / (kN + 1));
  }
}

// exp(x) = power * (1 + rest), for x up to 80. The power of two is 0 where it would be subnormal.
template <class V>
struct ExpParts {
  V power, rest;

  JAXDENSE_INLINE explicit ExpParts(V x) {
    using Real = ScalarOf<V>;
    constexpr int kMantissa = kIsDouble<V> ? 52 : 23, kBias = kIsDouble<V> ? 1023 : 127;
    // Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
    constexpr Real kRounder = 1.5 * (1ull << kMantissa) + kBias;
    // ln 2 in two parts; the first is short, so that its product with n is exact.
    constexpr Real kLn2High = kIsDouble<V> ? 0x1.62e42fee00000p-1 : 0x1.62e4p-1;
    constexpr Real kLn2Low = kIsDouble<V> ? 0x1.a39ef35793c76p-33 : 0x1.7f7d1cp-20;
    constexpr Real kLowest = -kBias * 0.6931471805599453;
    x = x < kLowest ? Splat<V>(kLowest) : x;
    const V rounded = x * Real(1.4426950408889634) + kRounder, n = rounded - kRounder;
    const V r = x - n * kLn2High - n * kLn2Low;
    power = (V)((BitsOf<V>)rounded << kMantissa);
    rest = r + r * r * ExpSeries<2, kIsDouble<V> ? 13 : 7>(r, 0.5);
  }
};

template <class V>
JAXDENSE_INLINE V Exp(V x) {
  const ExpParts<V> parts(x);
  return parts.power * parts.rest + parts.power;
}

template <class V>
JAXDENSE_INLINE V Expm1(V x) {
  const ExpParts<V> parts(x);
  return parts.power * parts.rest + (parts.power - 1);
}

// For x in [0, 1]: 2 atanh(s) with s = x / (2 + x), which is at most 1/3.
template <class V>
JAXDENSE_INLINE V Log1p(V x) {
  constexpr int kLastPower = kIsDouble<V> ? 33 : 13;
  const V s = x / (2 + x), square = s * s;
  V sum = Splat<V>(2.0 / kLastPower);
#pragma GCC unroll 16
  for (int power = kLastPower - 2; power > 0; power -= 2) {
    sum = sum * square + ScalarOf<V>(2.0 / power);
  }
  return sum * s;
}

// For positive normal numbers and infinity: the exponent, and Log1p of the mantissa's fraction.
template <class V>
JAXDENSE_INLINE V Log(V x) {
  using Real = ScalarOf<V>;
  constexpr int kMantissa = kIsDouble<V> ? 52 : 23, kBias = kIsDouble<V> ? 1023 : 127;
  const BitsOf<V> bits = (BitsOf<V>)x, exponent = bits >> kMantissa;
  const V mantissa = (V)(bits - ((exponent - kBias) << kMantissa));
  const V power = FromBits24<V>(__builtin_convertvector(exponent, LanesOf<uint32_t, Real>)) - kBias;
  return x < Real(__builtin_huge_val()) ? power * Real(0.6931471805599453) + Log1p(mantissa - 1)
                                        : x;
}

// For double, which is there for checks and not for speed.
template <class V, class Function>
JAXDENSE_INLINE V LaneByLane(V x, const Function& function) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = function(x[i]);
  return x;
}

// For z >= 0 it is t P(2 t - 1) exp(-z^2) with t = 2 / (2 + z). P is a Chebyshev fit, to 4.4e-8.
template <class V>
JAXDENSE_INLINE V Erfc(V x) {
  if constexpr (kIsDouble<V>) {
    return LaneByLane(x, [](double lane) { return __builtin_erfc(lane); });
  } else {
    constexpr float kTerms[] = {-0.00023442502f, 0.000383705333f, 0.00149004212f,
                                -0.00322366879f, -0.0107408323f,  0.0182187561f,
                                0.139734586f,    0.343580416f,    0.510791378f};
    const V t = 2 / (2 + Abs(x)), u = 2 * t - 1;
    V sum = Splat<V>(kTerms[0]);
#pragma GCC unroll 8
    for (int i = 1; i < 9; ++i) sum = sum * u + kTerms[i];
    const V tail = t * sum * Exp(-x * x);
    return x < 0 ? 2 - tail : tail;
  }
}

// sin(pi r), for r in [-1/2, 1/2].
template <class V>
JAXDENSE_INLINE V SinPiNearZero(V r) {
  using Real = ScalarOf<V>;
  constexpr int kLastPower = kIsDouble<V> ? 21 : 13;
  const V x = r * Real(3.141592653589793), square = x * x;
  V sum = Splat<V>(1);
#pragma GCC unroll 10
  for (int power = kLastPower; power > 1; power -= 2)
    sum = 1 + sum * (square * Real(-1.0 / (power * (power - 1))));
  return x * sum;
}

// sin(x + pi shift) for floats. The half turns are counted in double, which leaves a float's digits
// for x up to 1e8.
template <class V>
JAXDENSE_INLINE V ShiftedSin(V x, double shift) {
  using Wide = LanesOf<double, float>;
  constexpr double kRounder = 0x1.8p52;
  const Wide t =
      __builtin_convertvector(Abs(x) < 0x1p50f ? x : x * 0, Wide) * 0.3183098861837907 + shift;
  const Wide whole = t + kRounder - kRounder, odd = whole - 2 * (whole * 0.5 + kRounder - kRounder);
  return SinPiNearZero(__builtin_convertvector((t - whole) * (1 - 2 * odd * odd), V));
}

template <class V>
JAXDENSE_INLINE V Sin(V x) {
  if constexpr (kIsDouble<V>) {
    return LaneByLane(x, [](double lane) { return __builtin_sin(lane); });
  } else {
    return ShiftedSin(x, 0);
  }
}

template <class V>
JAXDENSE_INLINE V Cos(V x) {
  if constexpr (kIsDouble<V>) {
    return LaneByLane(x, [](double lane) { return __builtin_cos(lane); });
  } else {
    return ShiftedSin(x, 0.5);
  }
}

}  // namespace jaxdense::JAXDENSE_TARGET
