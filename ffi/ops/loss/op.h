// Each row's loss and, if asked, its gradient, both times `factor` and the row's weight.
#pragma once

#include "common/options.h"

namespace jaxdense {

struct LossOptions {
  LossKind kind;
  double label_smoothing, delta, factor;
  Buffer labels, targets;  // one of them: [rows] or [rows, columns]
  Buffer weights;          // [rows]; optional

  static LossOptions Parse(Call& call, int64_t rows, int64_t columns, DType real);
};

struct LossArgs {
  int64_t groups, rows, columns;
  DType real;
  LossOptions options;
  Buffer outputs;
  Buffer losses;    // in the arithmetic type
  Buffer gradient;  // in any: the arithmetic one if a loss scale is yet to be applied

  static LossArgs Parse(Call& call);
};

}  // namespace jaxdense
