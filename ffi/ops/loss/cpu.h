// One row's loss, for the op itself and for kernels that contain it.
#pragma once

#include "cpu/shuffle.h"
#include "math/loss.h"

namespace jaxdense::JAXDENSE_TARGET {

template <class Real>
JAXDENSE_INLINE Real CrossEntropy(const RowLoss<Real>& row, Range columns, View logits,
                                  View targets, Real* gradient, Real* statistics) {
  using V = Vec<Real>;
  const auto logit = [&](int64_t j, auto count)
                         JAXDENSE_INLINE_LAMBDA { return Load<Real>(logits, j, count); };
  const auto target = [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
    if (targets) return row.Smooth(Load<Real>(targets, j, count));
    return row.Smooth(Iota<V>() == Real(row.label - j) ? Splat<V>(1) : V{});
  };
  const Real largest = MaxOver<Real>(columns, logit);
  Pair<V> sum_exp{};
  V sum_target{}, sum_weighted{};
  ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
    const V shifted = Masked(logit(j, count) - largest, count, -kInfinity<Real>);
    const V e = Exp(shifted), t = Masked(target(j, count), count);
    if (gradient) Store(gradient + j, e, count);
    sum_exp = sum_exp + ExpTerms(shifted, e);
    sum_target += t;
    sum_weighted += Weighted(t, shifted);
  });
  const Categorical<Real> all({SumLanes(sum_exp.first), SumLanes(sum_exp.second)},
                              SumLanes(sum_target));
  if (statistics) all.Keep(statistics, largest, bool(targets));
  if (gradient) {
    ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
      Store(gradient + j, all.Slope(Load(gradient + j, count), target(j, count)) * row.factor,
            count);
    });
  }
  return (all.Shared() - SumLanes(sum_weighted)) * row.factor;
}

// Returns the loss, and writes its `gradient` and `statistics` unless they are null. The gradient
// may overwrite `outputs`.
template <class Real>
Real LossOfRow(const LossOptions& options, int64_t group, int64_t row_index, int64_t width,
               View outputs, Real* gradient, Real* statistics = nullptr) {
  const RowLoss<Real> row(options, group, row_index, width);
  const View targets = options.targets[group] + row_index * width;
  const Range columns{0, width};
  if (row.ignored) {
    if (statistics) Categorical<Real>({1, 0}, 0).Keep(statistics, 0, bool(targets));
    if (gradient) __builtin_memset(gradient, 0, width * sizeof(Real));
    return 0;
  }
  const LossKind kind = options.kind;
  const Real delta = options.delta;
  if (kind == LossKind::kCrossEntropy)
    return CrossEntropy(row, columns, outputs, targets, gradient, statistics);
  return row.factor * SumOver<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
           const auto loss = ElementLoss(kind, delta, Load<Real>(outputs, j, count),
                                         row.Smooth(Load<Real>(targets, j, count)));
           if (gradient) Store(gradient + j, loss.slope * row.factor, count);
           return loss.value;
         });
}

}  // namespace jaxdense::JAXDENSE_TARGET
