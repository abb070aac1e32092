// What the formulas in math/ need, for one number in a CUDA thread.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include "common/buffer.h"

#define JAXDENSE_TARGET cuda
#define JAXDENSE_FORMULA __device__ __forceinline__
#define JAXDENSE_OUTLINED __device__ __noinline__

namespace jaxdense::cuda {

template <class V>
using ScalarOf = V;

template <class V>
JAXDENSE_FORMULA V Splat(V value) {
  return value;
}

template <class V>
JAXDENSE_FORMULA V FromBits24(uint32_t bits) {
  return V(static_cast<int32_t>(bits));
}

#define JAXDENSE_FROM_LIBM(Name, name)                        \
  JAXDENSE_FORMULA float Name(float x) { return name##f(x); } \
  JAXDENSE_FORMULA double Name(double x) { return name(x); }
JAXDENSE_FROM_LIBM(Abs, fabs)
JAXDENSE_FROM_LIBM(Sqrt, sqrt)
JAXDENSE_FROM_LIBM(Floor, floor)
JAXDENSE_FORMULA float Fma(float a, float b, float c) { return fmaf(a, b, c); }
JAXDENSE_FORMULA double Fma(double a, double b, double c) { return fma(a, b, c); }
#if defined(__CUDACC_RTC__) && !defined(JAXDENSE_FULL_PRECISION)
// Most generated kernels round their factors or results to 11 bits, so the hardware's 21 are
// plenty.
#define JAXDENSE_QUICK_MATH
JAXDENSE_FORMULA float Exp(float x) { return __expf(x); }
JAXDENSE_FORMULA float Expm1(float x) {
  const float series =
      x * (1 + x * (1.0f / 2 + x * (1.0f / 6 + x * (1.0f / 24 + x * (1.0f / 120)))));
  return Abs(x) < 0.125f ? series : Exp(x) - 1;
}
JAXDENSE_FORMULA float Quotient(float a, float b) { return __fdividef(a, b); }
// Half the instructions of the general form, and 15 bits.
JAXDENSE_FORMULA float Tanh(float x) {
  const float elsewhere = 1 - Quotient(2, Exp(2 * x) + 1);
  return Abs(x) < 0x1p-7f ? x : elsewhere;
}
// The hardware's sine and cosine are good only within a turn. 2 pi comes in two parts.
JAXDENSE_FORMULA float WithinATurn(float x) {
  const float turns = rintf(x * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, x));
}
JAXDENSE_FORMULA float Sin(float x) { return Abs(x) < 0x1p-7f ? x : __sinf(WithinATurn(x)); }
JAXDENSE_FORMULA float Cos(float x) { return __cosf(WithinATurn(x)); }
#else
JAXDENSE_FROM_LIBM(Sin, sin)
JAXDENSE_FROM_LIBM(Cos, cos)
JAXDENSE_FROM_LIBM(Exp, exp)
JAXDENSE_FROM_LIBM(Expm1, expm1)
#endif
JAXDENSE_FROM_LIBM(Erfc, erfc)
JAXDENSE_FROM_LIBM(Log, log)
JAXDENSE_FROM_LIBM(Log1p, log1p)
#undef JAXDENSE_FROM_LIBM

}  // namespace jaxdense::cuda
