// Each row's loss, its gradient or both, times `factor` and the row's weight.
#pragma once

#include "common/options.h"

namespace jaxdense {

struct LossOptions {
  LossKind kind;
  double label_smoothing, delta, factor;
  Buffer labels, targets;  // one of them: [rows] or [rows, columns]
  Buffer weights;          // [rows]; optional
  Buffer dtotal;           // one number, a factor on all weights; optional

  static LossOptions Parse(Call& call, int64_t rows, int64_t columns, DType real);
};

// Of a row's cross-entropy: the largest output, the `excess` and the total target; see
// math/loss.h. Labels need no total.
JAXDENSE_INLINE constexpr int LossStatisticsFor(bool has_targets) { return 2 + has_targets; }

struct LossArgs {
  int64_t groups, rows, columns;
  DType real;
  LossOptions options;
  Buffer outputs;
  // Each result is optional.
  Buffer losses, statistics;  // in the arithmetic type
  Buffer gradient;            // in any: the arithmetic one if a loss scale is yet to be applied

  JAXDENSE_INLINE View StatisticsOf(int64_t group, int64_t row) const {
    return statistics[group] + row * LossStatisticsFor(bool(options.targets));
  }

  static LossArgs Parse(Call& call);
};

}  // namespace jaxdense
