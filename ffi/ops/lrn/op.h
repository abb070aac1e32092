// Local response normalisation: y = x * base^-beta, with base = k + alpha / size * sum(x^2) over
// channels c - (size - 1) / 2 to c + size / 2.
#pragma once

#include "common/buffer.h"

namespace jaxdense {

class Call;

struct Lrn {
  int64_t groups, rows, columns;
  DType real;
  int64_t before, after;  // the channels on each side
  double alpha_over_size, beta, k;
  Buffer x;
  Buffer scale, ratio;  // base^-beta and y / base, for the backward pass
};

struct LrnArgs {
  Lrn lrn;
  Buffer y;

  static LrnArgs Parse(Call& call);
};

struct LrnBackwardArgs {
  Lrn lrn;
  Buffer dy, dx;

  static LrnBackwardArgs Parse(Call& call);
};

}  // namespace jaxdense
