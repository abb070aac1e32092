// Norm, activation and dropout on some rows, for the op itself and for kernels that contain it.
#pragma once

#include "cpu/tasks.h"
#include "ops/normalize/op.h"

namespace jaxdense::JAXDENSE_TARGET {

// Each view points at the first of the rows, and rows lie `stride` elements apart.
struct ForwardRows {
  View x, residual, pre_norm, y;
  int64_t stride;
};

struct BackwardRows {
  View x, dy, dpre_norm, dx, dresidual;
  int64_t stride;
  void* sums;  // [kColumnSums, sums_stride], to add to; may be null
  int64_t sums_stride;
};

// A row norm needs `patch.columns` to be the whole row. y may be x, and dx may be dy.
template <class Real>
void NormalizeRows(const NormalizeOptions& options, const Patch& patch, const ForwardRows& rows);
template <class Real>
void NormalizeRowsBackward(const NormalizeOptions& options, const Patch& patch,
                           const BackwardRows& rows);

}  // namespace jaxdense::JAXDENSE_TARGET
