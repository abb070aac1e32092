// The losses, element by element. A kernel adds the sums over a row.
#pragma once

#include "math/activation.h"
#include "math/softmax.h"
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
    Real weight = options.weights ? options.weights[group].as<Real>()[row] : 1;
    if (options.dtotal) weight *= *options.dtotal[group].as<Real>();
    const Real smoothing = Real(options.label_smoothing);
    ignored = weight == 0;
    factor = weight * Real(options.factor) / (categorical ? 1 : Real(columns));
    keep = 1 - smoothing;
    lift = smoothing / (categorical ? Real(columns) : 2);
    label = options.labels ? options.labels[group].as<int32_t>()[row] : 0;
    if (!ignored && (label < 0 || label >= columns)) factor = Real(__builtin_nan(""));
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

// One row's cross-entropy, given its sums. `shifted` is an output less the row's largest.
template <class Real>
class Categorical {
 public:
  JAXDENSE_FORMULA Categorical(Pair<Real> exp_sums, Real total_target)
      : Categorical(Excess(exp_sums), total_target) {}

  // Writes the row's statistics, from which a backward pass can start.
  JAXDENSE_FORMULA void Keep(Real* statistics, Real largest, bool has_targets) const {
    statistics[0] = largest, statistics[1] = excess_;
    if (has_targets) statistics[2] = total_target_;
  }

  static JAXDENSE_FORMULA Categorical Kept(const Real* statistics, bool has_targets) {
    return {statistics[1], has_targets ? statistics[2] : 1};
  }

  // The loss is this plus the classes' terms.
  JAXDENSE_FORMULA Real Shared() const { return total_target_ * Log1p(excess_); }

  // softmax * total_target - target, in an order that is exact where both are almost 1.
  template <class V>
  JAXDENSE_FORMULA V Slope(V exponential, V target) const {
    return (exponential * total_target_ - target - target * excess_) * inverse_;
  }

  JAXDENSE_FORMULA Curve<Real> Term(Real shifted, Real target) const {
    return {-Weighted(target, shifted), Slope(Exp(shifted), target)};
  }

 private:
  JAXDENSE_FORMULA Categorical(Real excess, Real total_target)
      : excess_(excess), inverse_(1 / (1 + excess)), total_target_(total_target) {}

  Real excess_, inverse_, total_target_;
};

template <class V>
JAXDENSE_FORMULA Curve<V> BinaryCrossEntropy(V output, V target) {
  // The chance that the output gives its less likely class, and the target's weight on that class.
  const V e = Exp(-Abs(output)), chance = Quotient(e, 1 + e),
          weight = output < 0 ? target : 1 - target;
  return {Weighted(weight, Abs(output)) + Log1p(e), output < 0 ? chance - weight : weight - chance};
}

template <class V>
JAXDENSE_FORMULA Curve<V> Huber(V gap, ScalarOf<V> delta) {
  const V clamped = gap > delta ? Splat<V>(delta) : gap < -delta ? Splat<V>(-delta) : gap;
  return {clamped * (gap - clamped / 2), clamped};
}

template <class V>
JAXDENSE_FORMULA V Relative(V gap, V output) {
  return gap / (output * output + ScalarOf<V>(0.01));
}

// One element's term of a loss that is a mean over features, and its derivative.
template <class V>
JAXDENSE_FORMULA Curve<V> ElementLoss(LossKind kind, ScalarOf<V> delta, V output, V target) {
  const V gap = output - target;
#define JAXDENSE_CASE(enumerator, name, term, derivative) \
  if (kind == LossKind::enumerator) return {term, derivative};
  JAXDENSE_ELEMENT_LOSSES(JAXDENSE_CASE)
#undef JAXDENSE_CASE
  return {Splat<V>(__builtin_nan("")), Splat<V>(__builtin_nan(""))};  // cross-entropy is not one
}

}  // namespace jaxdense::JAXDENSE_TARGET
