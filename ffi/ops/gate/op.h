// y = activation(x) * side, element by element. It has a kernel on the CPU alone.
#pragma once

#include "common/options.h"

namespace jaxdense {

struct Gating {
  int64_t groups, rows, columns;
  DType real;
  ActivationOptions activation;
  Buffer x, side;
};

struct GateArgs : Gating {
  Buffer y;

  static GateArgs Parse(Call& call);
};

// The gradients of x and side take their places.
struct GateBackwardArgs : Gating {
  Buffer dy;

  static GateBackwardArgs Parse(Call& call);
};

}  // namespace jaxdense
