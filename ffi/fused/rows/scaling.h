// What normalizes a row, once it has been measured.
#pragma once

#include "fused/rows/vector.h"

namespace jaxdense::cuda {

inline constexpr bool kCentres = kLayer.norm == Norm::kLayer;

struct Scaling {
  float inverse = 1;  // of the row's deviation
  // The row's mean is centre + rest / inverse. If the row is almost constant, the norm would
  // magnify what a single rounded number loses.
  float centre = 0, rest = 0;

  JAXDENSE_FORMULA Vector Normalized(Vector x) const {
    JAXDENSE_FOR_VECTOR(i) x[i] = kCentres ? (x[i] - centre) * inverse - rest : x[i] * inverse;
    return x;
  }
};

}  // namespace jaxdense::cuda
