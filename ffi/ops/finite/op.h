// Whether a step may be applied: one flag for many arrays.
//
// The first 2 * pairs arrays are the factors (input, dz) of weight gradients that will never be
// stored. No element of such a gradient exceeds rows * max|input| * max|dz|, so that bound stands
// in for it. Those bounds, and the other arrays among the first `gradients`, must stay below
// `limit`.
#pragma once

#include "common/options.h"

namespace jaxdense {

inline constexpr int kMaxChecked = 64;

struct FiniteArgs {
  int64_t groups;
  DType real;
  int count, pairs, gradients;
  Buffer arrays[kMaxChecked];
  int64_t pair_rows[kMaxChecked / 2];
  Buffer limit, finite;
  OptimizerOptions optimizer;  // without a `limit`, what that follows from
  int64_t parts;
  Buffer scratch;  // [count, parts]: largest magnitudes, with infinity for NaN

  static FiniteArgs Parse(Call& call);
};

}  // namespace jaxdense
