// jax.random.fold_in for JAX's default keys: Threefry-2x32 with 20 rounds (Salmon et al., 2011).
#pragma once

#include "math/dropout.h"

namespace jaxdense::JAXDENSE_TARGET {

JAXDENSE_FORMULA Seed FoldIn(Seed key, uint32_t data) {
  constexpr int kRotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t schedule[3] = {key.first, key.second, key.first ^ key.second ^ 0x1bd11bdau};
  uint32_t x = key.first, y = data + key.second;
#ifdef __CUDACC__
#pragma unroll
#endif
  for (int round = 0; round < 20; ++round) {
    const int bits = kRotations[round % 8], injection = round / 4 + 1;
    x += y;
    y = (y << bits | y >> (32 - bits)) ^ x;
    if (round % 4 == 3)
      x += schedule[injection % 3], y += schedule[(injection + 1) % 3] + injection;
  }
  return {x, y};
}

}  // namespace jaxdense::JAXDENSE_TARGET
