// The mean and the biased variance of each column: BatchNorm's first half.
#pragma once

#include "common/options.h"

namespace jaxdense {

struct StatisticsArgs {
  int64_t groups, rows, columns;
  DType real;
  Buffer x, mean, var;
  int64_t parts;
  Buffer scratch;  // [parts, 2, columns]: each part's mean and sum of squared deviations

  static StatisticsArgs Parse(Call& call);
};

// dx = direct + (dmean + 2 * dvar * (x - mean)) / batch_rows.
struct StatisticsBackwardArgs {
  int64_t groups, rows, columns;
  int64_t batch_rows;  // of the whole batch, of which a device may hold a piece
  DType real;
  Buffer x, mean, dmean, dvar, direct, dx;

  static StatisticsBackwardArgs Parse(Call& call);
};

}  // namespace jaxdense
