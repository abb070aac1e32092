// The softmax's sum and its backward pass, in forms that keep their digits when one element has
// almost all of the probability. `shifted` is an element less the row's largest.
#pragma once

#include "math/platform.h"

namespace jaxdense::JAXDENSE_TARGET {

// One element's terms of the row's sums: how many elements are the largest, and exp of the others.
template <class V>
JAXDENSE_FORMULA Pair<V> ExpTerms(V shifted, V exponential) {
  return {shifted == 0 ? Splat<V>(1) : V{}, shifted == 0 ? V{} : exponential};
}

// The same for one number, added to the sums.
template <class Real>
JAXDENSE_FORMULA void AddExpTerms(Real shifted, Real& largest, Real& others) {
  const Real exponential = Exp(shifted);
  if (shifted == 0) largest += 1;
  if (shifted != 0) others += exponential;
}

// Corrects those sums when every `shifted` changes by `fall`, as a larger element has been met.
template <class Real>
JAXDENSE_FORMULA void RestateExpTerms(Real fall, Real& largest, Real& others) {
  if (fall != 0) others += largest, largest = 0;
  others *= Exp(fall);
}

// The sum of exp(shifted), less 1.
template <class Real>
JAXDENSE_FORMULA Real Excess(Pair<Real> sums) {
  return sums.first - 1 + sums.second;
}

template <class V>
JAXDENSE_FORMULA auto IsDominant(V y) {
  return y > ScalarOf<V>(0.75);
}

// The gradient of a softmax y is the same for any constant taken from dy. Taking the dy of the
// dominant element, which is the sum of these terms, leaves nothing to cancel.
template <class V>
JAXDENSE_FORMULA V DominantTerm(V y, V dy) {
  return IsDominant(y) ? dy : V{};
}

// One element's term of the row's sum.
template <class V>
JAXDENSE_FORMULA V SoftmaxBackwardTerm(bool log, V y, V dy) {
  return log ? dy : y * dy;
}

template <class V>
JAXDENSE_FORMULA auto IsCloseToZero(V log_y) {
  using Real = ScalarOf<V>;
  return log_y > Real(sizeof(Real) == 4 ? -1.0 / 16 : -1.0 / 1024);
}

template <class V>
JAXDENSE_FORMULA V SoftmaxBackward(bool log, V y, V dy, ScalarOf<V> row_sum,
                                   bool may_be_close = true) {
  using Real = ScalarOf<V>;
  if (!log) return y * (dy - row_sum);
  const V far = dy - Exp(y) * row_sum;
  if (!may_be_close) return far;
  // Close to 0, four terms give exp(y) - 1 for a fraction of Expm1's cost.
  const V series = y * (1 + y * (Real(1.0 / 2) + y * (Real(1.0 / 6) + y * Real(1.0 / 24))));
  return IsCloseToZero(y) ? dy - row_sum - series * row_sum : far;
}

}  // namespace jaxdense::JAXDENSE_TARGET
