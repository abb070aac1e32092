// Combines 1, 2 or 4 numbers at once, in a fixed order. Every lane gets all results.
//
// Where it pays, a lane follows only the number that its own position in the warp picks, so that
// one shuffle serves them all.
#pragma once

#include "fused/packed.h"

namespace jaxdense::cuda {

// Over each run of kLanes, in which lane l starts with its `own` share of the number l % kCount.
template <int kLanes, int kCount, class Combine>
JAXDENSE_FORMULA void FromShares(float own, float (&results)[kCount], const Combine& combine) {
  own = AcrossLanes<kCount, kLanes>(own, combine);
  JAXDENSE_FOR(i, kCount)
    results[i] = kCount == 1 ? own : __shfl_sync(~0u, own, Lane() / kLanes * kLanes + i);
}

// Lane l's share of the number l % kCount, for the kCount lanes around it.
template <int kCount, class Combine>
JAXDENSE_FORMULA float ShareOf(const float (&values)[kCount], const Combine& combine) {
  const auto keep_one = [&](float a, float b, int distance) {
    const bool keeps_b = Lane() & distance;
    return combine(keeps_b ? b : a, __shfl_xor_sync(~0u, keeps_b ? a : b, distance));
  };
  if constexpr (kCount == 1) return values[0];
  if constexpr (kCount == 2) return keep_one(values[0], values[1], 1);
  if constexpr (kCount == 4) {
    const float low = keep_one(values[0], values[1], 1), high = keep_one(values[2], values[3], 1);
    return keep_one(low, high, 2);
  }
}

template <int kLanes, int kCount, class Combine>
JAXDENSE_FORMULA void AllAcrossLanes(float (&values)[kCount], const Combine& combine) {
  if constexpr (kCount == 4 && kLanes >= 16) {
    FromShares<kLanes>(ShareOf(values, combine), values, combine);
  } else {
    JAXDENSE_FOR(i, kCount) values[i] = AcrossLanes<1, kLanes>(values[i], combine);
  }
}

// From `of_warps` [kWarps, kCount] in shared memory.
template <int kWarps, int kCount, class Combine>
JAXDENSE_FORMULA void AllOfWarps(const float* of_warps, float (&results)[kCount],
                                 const Combine& combine, float neutral) {
  if constexpr (kWarps > 8) {
    float own = neutral;
    JAXDENSE_FOR(turn, CeilDiv(kWarps * kCount, kWarp)) {
      if (const int i = turn * kWarp + Lane(); i < kWarps * kCount) own = combine(own, of_warps[i]);
    }
    FromShares<kWarp>(own, results, combine);
  } else {
    JAXDENSE_FOR(warp, kWarps) {
      const auto theirs = Packed<DType::kF32, kCount>::Load(of_warps + warp * kCount).Widened();
      JAXDENSE_FOR(i, kCount) results[i] = warp ? combine(results[i], theirs[i]) : theirs[i];
    }
  }
}

}  // namespace jaxdense::cuda
