// The maximum or the mean of each window, and their gradients.
#pragma once

#include "common/windows.h"

namespace jaxdense {

struct Pooling {
  int64_t groups, channels;
  DType real;
  Windows windows;
  // One of these says which pool it is, except for a maximum that is not differentiated.
  Buffer chosen;  // [outputs, channels]: the tap of the first maximum
  Buffer shares;  // [outputs of one image]: the reciprocal of each mean's count
};

struct PoolArgs {
  Pooling pooling;
  Buffer x, y;

  static PoolArgs Parse(Call& call);
};

struct PoolBackwardArgs {
  Pooling pooling;
  Buffer dy, dx;

  static PoolBackwardArgs Parse(Call& call);
};

}  // namespace jaxdense
