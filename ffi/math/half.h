// The 16-bit types in integer arithmetic, for processors with no instruction for them. `Words` is
// a uint32_t or a vector of them, `Floats` the float type of its size. Narrowing rounds to even.
#pragma once

#include "common/buffer.h"

namespace jaxdense {

template <class To, class From>
JAXDENSE_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

template <class Floats, class Words>
JAXDENSE_INLINE Floats WidenBF16(Words half) {
  return BitCast<Floats>(half << 16);
}

template <class Words, class Floats>
JAXDENSE_INLINE Words NarrowBF16(Floats x) {
  const Words bits = BitCast<Words>(x);
  return x == x ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : bits >> 16 | 0x40u;
}

template <class Floats, class Words>
JAXDENSE_INLINE Floats WidenF16(Words half) {
  constexpr uint32_t kRebias = (127 - 15) << 23;
  const Words magnitude = half & 0x7fffu;
  const Words normal = (magnitude << 13) + kRebias;
  // A subnormal's bits, placed in the mantissa of 0.5, add their own value to it.
  const Words subnormal = BitCast<Words>(BitCast<Floats>(magnitude | 0x3f000000u) - 0.5f);
  const Words wide = magnitude < 0x400u    ? subnormal
                     : magnitude < 0x7c00u ? normal
                                           : normal + kRebias;
  return BitCast<Floats>(wide | (half & 0x8000u) << 16);
}

template <class Words, class Floats>
JAXDENSE_INLINE Words NarrowF16(Floats x) {
  constexpr uint32_t kRebias = (127 - 15) << 23, kSmallestNormal = 113u << 23;
  constexpr uint32_t kOverflow = 143u << 23, kFloatInfinity = 255u << 23;
  const Words bits = BitCast<Words>(x), magnitude = bits & 0x7fffffffu;
  const Words normal = (magnitude - kRebias + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  const Words subnormal = BitCast<Words>(BitCast<Floats>(magnitude) + 0.5f) - 0x3f000000u;
  const Words special = magnitude > kFloatInfinity ? Words{} + 0x7e00u : Words{} + 0x7c00u;
  const Words half = magnitude < kSmallestNormal ? subnormal
                     : magnitude < kOverflow     ? normal
                                                 : special;
  return half | (bits >> 16 & 0x8000u);
}

}  // namespace jaxdense
