// The backward pass of softmax and log_softmax, from their result y.
#pragma once

#include "math/platform.h"

namespace jaxdense::JAXDENSE_TARGET {

// One element's term of the row's sum.
template <class V>
JAXDENSE_FORMULA V SoftmaxBackwardTerm(bool log, V y, V dy) {
  return log ? dy : y * dy;
}

template <class V>
JAXDENSE_FORMULA V SoftmaxBackward(bool log, V y, V dy, ScalarOf<V> row_sum) {
  return log ? dy - Exp(y) * row_sum : y * (dy - row_sum);
}

}  // namespace jaxdense::JAXDENSE_TARGET
