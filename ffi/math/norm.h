// The parts of the norms that do not depend on how a kernel walks its rows.
#pragma once

#include "math/platform.h"
#include "ops/normalize/op.h"
#include "ops/statistics/op.h"

namespace jaxdense::JAXDENSE_TARGET {

template <class V>
JAXDENSE_FORMULA V InverseDeviation(V variance, double eps) {
  return 1 / Sqrt(variance + ScalarOf<V>(eps));
}

// What a row norm's backward pass subtracts because the statistics depend on every element:
// dx = inverse_deviation * (g - mean(g) - normalized * mean(g * normalized)).
template <class Real>
struct RowCorrection {
  Real mean_g, mean_g_normalized;

  template <class V>
  JAXDENSE_FORMULA V Apply(V g, V normalized, Real inverse_deviation) const {
    return inverse_deviation * (g - mean_g - normalized * mean_g_normalized);
  }
};

// The gradient of a column's variance, from that of its norm_w.
template <class V>
JAXDENSE_FORMULA V VarianceGradient(V dnorm_w, V norm_w, V variance, double eps) {
  return -dnorm_w * norm_w / (2 * (variance + ScalarOf<V>(eps)));
}

// Writes the wanted gradients of some columns from their three sums. load(view) and
// store(view, value) reach those columns of a per-column operand.
template <class V, class Load, class Store>
JAXDENSE_FORMULA void StoreColumnGradients(const NormalizeBackwardArgs& args, int64_t group,
                                           const V (&sums)[kColumnSums], const Load& load,
                                           const Store& store) {
  if (args.dnorm_w) store(args.dnorm_w[group], sums[kNormWSum]);
  if (args.dnorm_b) store(args.dnorm_b[group], sums[kNormBSum]);
  if (args.dbias) store(args.dbias[group], sums[kBiasSum]);
  if (args.dmean) store(args.dmean[group], -sums[kBiasSum]);
  if (args.dvar) {
    const NormalizeOptions& options = args.options;
    const V norm_w = options.norm_w ? load(options.norm_w[group]) : Splat<V>(1);
    store(args.dvar[group],
          VarianceGradient(sums[kNormWSum], norm_w, load(options.var[group]), options.eps));
  }
}

// Statistics of some rows, merged by the formula of Chan, Golub and LeVeque. Unlike E[x^2] - E[x]^2
// it keeps its digits when the mean is large.
template <class V>
struct Statistics {
  ScalarOf<V> count;
  V mean, squares;  // squares is the sum of squared deviations

  JAXDENSE_FORMULA void Merge(const Statistics& other) {
    if (other.count == 0) return;
    const ScalarOf<V> share = count == 0 ? 1 : other.count / (count + other.count);
    const V gap = other.mean - mean;
    mean += gap * share;
    squares += other.squares + gap * (count * share) * gap;
    count += other.count;
  }
};

template <class V>
JAXDENSE_FORMULA V StatisticsBackward(V direct, V deviation, V dmean, V dvar, ScalarOf<V> per_row) {
  return direct + (dmean + 2 * dvar * deviation) * per_row;
}

}  // namespace jaxdense::JAXDENSE_TARGET
