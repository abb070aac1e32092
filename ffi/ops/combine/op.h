// y = alpha * a + beta * b, element by element, in any mix of types. Without b it scales or casts;
// without a it fills y with alpha.
#pragma once

#include "common/options.h"

namespace jaxdense {

struct CombineArgs {
  int64_t groups;
  DType real;
  Buffer a, b, alpha, beta, y;  // alpha and beta are scalars, 1 if absent

  static CombineArgs Parse(Call& call);
};

}  // namespace jaxdense
