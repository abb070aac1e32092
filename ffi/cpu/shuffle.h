// Operations across the lanes of vectors: reductions and the transpose.
#pragma once

#include "cpu/simd.h"

namespace jaxdense::JAXDENSE_TARGET {

// Lane i of the result is lane Pattern::Source(i) of a and b laid end to end.
template <class Pattern, class V, size_t... kLane>
JAXDENSE_INLINE V Shuffle(V a, V b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::Source(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::Source(kLane)...});
#endif
}
template <class Pattern, class V>
JAXDENSE_INLINE V Shuffle(V a, V b) {
  return Shuffle<Pattern>(a, b, std::make_index_sequence<kLanes<ScalarOf<V>>>{});
}

template <int kDistance>
struct Butterfly {
  static constexpr int Source(int lane) { return lane ^ kDistance; }
};

template <int kDistance, class V, class Combine>
JAXDENSE_INLINE ScalarOf<V> Fold(V v, const Combine& combine) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    return Fold<kDistance / 2>(combine(v, Shuffle<Butterfly<kDistance>>(v, v)), combine);
  }
}

template <class V>
JAXDENSE_INLINE ScalarOf<V> SumLanes(V v) {
  return Fold<kLanes<ScalarOf<V>> / 2>(v, [](V a, V b) JAXDENSE_INLINE_LAMBDA { return a + b; });
}

template <class V>
JAXDENSE_INLINE V Larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
JAXDENSE_INLINE ScalarOf<V> MaxLanes(V v) {
  return Fold<kLanes<ScalarOf<V>> / 2>(
      v, [](V a, V b) JAXDENSE_INLINE_LAMBDA { return Larger(a, b); });
}

// The sum of term(index, count) over `range`. Lanes past the end are left out.
template <class Real, class Term>
JAXDENSE_INLINE Real SumOver(Range range, const Term& term) {
  constexpr int kChains = 4;  // enough to hide the latency of an addition
  Vec<Real> sums[kChains] = {};
  for (; range.size() >= kChains * kLanes<Real>; range.begin += kChains * kLanes<Real>) {
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) sums[i] += term(range.begin + i * kLanes<Real>, AllLanes{});
  }
  ForVectors<Real>(range, [&](int64_t index, auto count) JAXDENSE_INLINE_LAMBDA {
    sums[0] += Masked(term(index, count), count);
  });
  return SumLanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The largest term(index, count) over `range`. NaN may be passed over.
template <class Real, class Term>
JAXDENSE_INLINE Real MaxOver(Range range, const Term& term) {
  constexpr Real kLowest = -__builtin_huge_val();
  auto largest = Splat<Vec<Real>>(kLowest);
  ForVectors<Real>(range, [&](int64_t index, auto count) JAXDENSE_INLINE_LAMBDA {
    largest = Larger(Masked(term(index, count), count, kLowest), largest);
  });
  return MaxLanes(largest);
}

// Swaps the off-diagonal kSize x kSize blocks of a pair of rows.
template <int kCount, int kSize, bool kUpper>
struct BlockSwap {
  static constexpr int Source(int lane) {
    return (lane & kSize ? kCount + lane - kSize : lane) + (kUpper ? kSize : 0);
  }
};

template <class V, int kCount, int kSize = kCount / 2>
JAXDENSE_INLINE void Transpose(V (&rows)[kCount]) {
  if constexpr (kSize > 0) {
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) {
      if (i & kSize) continue;
      const V a = rows[i], b = rows[i + kSize];
      rows[i] = Shuffle<BlockSwap<kCount, kSize, false>>(a, b);
      rows[i + kSize] = Shuffle<BlockSwap<kCount, kSize, true>>(a, b);
    }
    Transpose<V, kCount, kSize / 2>(rows);
  }
}

}  // namespace jaxdense::JAXDENSE_TARGET
