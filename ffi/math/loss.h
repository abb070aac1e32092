// The losses, element by element. A kernel adds the sums over a row.
#pragma once

#include "math/activation.h"
#include "ops/loss/op.h"

namespace jaxdense::JAXDENSE_TARGET {

// The constants of one row's loss.
template <class Real>
struct RowLoss {
  Real factor;      // on the sum over the row and on the gradient
  Real keep, lift;  // a smoothed target is keep * target + lift
  int32_t label;
  bool ignored;  // weight 0: the loss and the gradient are 0 whatever the row holds

  JAXDENSE_FORMULA RowLoss(const LossOptions& options, int64_t group, int64_t row,
                           int64_t columns) {
    const bool categorical = options.kind == LossKind::kCrossEntropy;
    const Real weight = options.weights ? options.weights[group].as<Real>()[row] : 1;
    const Real smoothing = Real(options.label_smoothing);
    ignored = weight == 0;
    factor = weight * Real(options.factor) / (categorical ? 1 : Real(columns));
    keep = 1 - smoothing;
    lift = smoothing / (categorical ? Real(columns) : 2);
    label = options.labels ? options.labels[group].as<int32_t>()[row] : 0;
    if (label < 0 || label >= columns) factor = Real(__builtin_nan(""));
  }

  template <class V>
  JAXDENSE_FORMULA V Smooth(V target) const {
    return keep * target + lift;
  }
};

// weight * value, where a weight of 0 also silences an infinite value.
template <class V>
JAXDENSE_FORMULA V Weighted(V weight, V value) {
  return weight == 0 ? V{} : weight * value;
}

// One class's term of a cross-entropy, and its derivative. `shifted` is the output less the row's
// largest, and `ratio` the sum of the targets over that of exp(shifted). The row's loss is the sum
// of the terms, plus the sum of the targets times the logarithm of that of exp(shifted).
template <class V>
JAXDENSE_FORMULA Curve<V> CategoricalLoss(V shifted, V target, ScalarOf<V> ratio) {
  return {-Weighted(target, shifted), Exp(shifted) * ratio - target};
}

template <class V>
JAXDENSE_FORMULA V BinaryCrossEntropy(V output, V target) {
  return Weighted(output < 0 ? target : 1 - target, Abs(output)) + Log1p(Exp(-Abs(output)));
}

// One element's term of a loss that is a mean over features, and its derivative.
template <class V>
JAXDENSE_FORMULA Curve<V> ElementLoss(LossKind kind, V output, V target) {
#define JAXDENSE_CASE(enumerator, name, term, derivative) \
  if (kind == LossKind::enumerator) return {term, derivative};
  JAXDENSE_ELEMENT_LOSSES(JAXDENSE_CASE)
#undef JAXDENSE_CASE
  return {Splat<V>(__builtin_nan("")), Splat<V>(__builtin_nan(""))};  // cross-entropy is not one
}

}  // namespace jaxdense::JAXDENSE_TARGET
