// One row's loss, for the op itself and for kernels that contain it.
#pragma once

#include "cpu/shuffle.h"
#include "math/loss.h"

namespace jaxdense::JAXDENSE_TARGET {

template <class Real>
JAXDENSE_INLINE Real CrossEntropy(const RowLoss<Real>& row, Range columns, View logits,
                                  View targets, Real* gradient) {
  using V = Vec<Real>;
  const auto logit = [&](int64_t j, auto count)
                         JAXDENSE_INLINE_LAMBDA { return Load<Real>(logits, j, count); };
  const auto target = [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
    if (targets) return row.Smooth(Load<Real>(targets, j, count));
    return row.Smooth(Iota<V>() == Real(row.label - j) ? Splat<V>(1) : V{});
  };
  const Real largest = MaxOver<Real>(columns, logit);
  V sum_exp{}, sum_target{}, sum_weighted{};
  ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
    const V shifted = Masked(logit(j, count) - largest, count, -kInfinity<Real>);
    const V e = Exp(shifted), t = Masked(target(j, count), count);
    if (gradient) Store(gradient + j, e, count);
    sum_exp += e;
    sum_target += t;
    sum_weighted += Weighted(t, shifted);
  });
  const Real total_exp = SumLanes(sum_exp), total_target = SumLanes(sum_target);
  if (gradient) {
    const Real share = total_target / total_exp;
    ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
      Store(gradient + j, (Load(gradient + j, count) * share - target(j, count)) * row.factor,
            count);
    });
  }
  return (total_target * Log(total_exp) - SumLanes(sum_weighted)) * row.factor;
}

// Returns the loss, and writes its gradient unless `gradient` is null. That may overwrite
// `outputs`.
template <class Real>
Real LossOfRow(const LossOptions& options, int64_t group, int64_t row_index, int64_t width,
               View outputs, Real* gradient) {
  const RowLoss<Real> row(options, group, row_index, width);
  const View targets = options.targets[group] + row_index * width;
  const Range columns{0, width};
  if (row.ignored) {
    if (gradient) __builtin_memset(gradient, 0, width * sizeof(Real));
    return 0;
  }
  const LossKind kind = options.kind;
  if (kind == LossKind::kCrossEntropy)
    return CrossEntropy(row, columns, outputs, targets, gradient);
  return row.factor * SumOver<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
           const auto loss = ElementLoss(kind, Load<Real>(outputs, j, count),
                                         row.Smooth(Load<Real>(targets, j, count)));
           if (gradient) Store(gradient + j, loss.slope * row.factor, count);
           return loss.value;
         });
}

}  // namespace jaxdense::JAXDENSE_TARGET
