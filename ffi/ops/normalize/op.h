// y = dropout(activation(norm(x + residual + bias) * norm_w + norm_b)) in one pass, and its
// backward. Every part is optional, so this also serves activations, dropout and fused add+norm.
#pragma once

#include "common/options.h"

namespace jaxdense {

// kColumns normalises by a given mean and variance of each column: BatchNorm's second half.
enum class Norm : int32_t { kNone, kRms, kLayer, kColumns };

JAXDENSE_INLINE bool IsRowNorm(Norm norm) { return norm == Norm::kRms || norm == Norm::kLayer; }

struct NormalizeOptions {
  Norm norm;
  double eps;
  Buffer bias, norm_w, norm_b, mean, var;  // [columns], in the arithmetic type
  ActivationOptions activation;
  DropoutOptions dropout;

  // With `measures`, the mean and the variance are results, which the caller must fill first.
  static NormalizeOptions Parse(Call& call, int64_t columns, DType real, const char* suffix = "",
                                bool measures = false);
};

struct NormalizeArgs {
  int64_t groups, rows, columns;
  DType real;
  NormalizeOptions options;
  Buffer x, y;
  Buffer residual, pre_norm;  // both or neither; the norm reads the rounded pre_norm

  static NormalizeArgs Parse(Call& call);
};

// The column sums of the backward pass, in their order in the scratch buffer.
enum ColumnSum { kNormWSum, kNormBSum, kBiasSum, kColumnSums };

struct NormalizeBackwardArgs {
  int64_t groups, rows, columns;
  DType real;
  NormalizeOptions options;
  Buffer x, dy;  // x is pre_norm where the forward pass had a residual
  Buffer dpre_norm;
  Buffer dx, dresidual;  // the same values in two types
  Buffer dbias, dnorm_w, dnorm_b, dmean, dvar;
  int64_t parts;
  Buffer scratch;  // [parts, kColumnSums, columns]; absent if no column sum is wanted

  static NormalizeBackwardArgs Parse(Call& call);
};

}  // namespace jaxdense
