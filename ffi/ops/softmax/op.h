// softmax and log_softmax of each row. The backward pass needs only the result.
#pragma once

#include "common/options.h"

namespace jaxdense {

struct SoftmaxArgs {
  int64_t groups, rows, columns;
  DType real;
  bool log;
  Buffer x, y;

  static SoftmaxArgs Parse(Call& call);
};

struct SoftmaxBackwardArgs {
  int64_t groups, rows, columns;
  DType real;
  bool log;
  Buffer y, dy, dx;

  static SoftmaxBackwardArgs Parse(Call& call);
};

}  // namespace jaxdense
