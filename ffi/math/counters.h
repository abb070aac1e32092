// The twin of `Count` in jaxdense/_kernels/counters.py.
#pragma once

#include "math/platform.h"

namespace jaxdense::JAXDENSE_TARGET {

JAXDENSE_FORMULA int32_t NextStep(int32_t step) {
  constexpr int32_t kLast = 0x7fffffff, kAfterLast = 0x7f000000;
  return step == kLast ? kAfterLast : step + 1;
}

JAXDENSE_FORMULA int32_t NextSkipped(int32_t skipped, int32_t next_step, bool is_finite) {
  return Min(skipped, next_step - 1) + !is_finite;
}

}  // namespace jaxdense::JAXDENSE_TARGET
