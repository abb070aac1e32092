// The matrix product, with one of two epilogues: bias and activation, or an optimiser step.
#pragma once

#include "common/options.h"

namespace jaxdense {

// A[m, k] times B[k, n]. At most one of them is stored transposed.
struct Factors {
  int64_t groups, m, n, k;
  Buffer a, b;  // b may be float32 beside a 16-bit a, and is then rounded to a's type
  bool transpose_a, transpose_b;
  bool exact;  // false lets CUDA round float32 factors to TF32
  DType real;
  int64_t splits;  // parts of k that are summed apart, then in order
  Buffer scratch;  // [splits, m, n]; absent for one split
};

// z = A B + bias, y = activation(z).
struct ProductArgs {
  Factors factors;
  Buffer bias;
  ActivationOptions activation;
  Buffer y, z;  // z is optional

  static ProductArgs Parse(Call& call);
};

// A B is the gradient of w, which takes its optimiser step in place.
struct ProductUpdateArgs {
  Factors factors;
  OptimizerOptions optimizer;
  Buffer w, moments;  // [m, n] and [optimizer.rows(), m, n]

  static ProductUpdateArgs Parse(Call& call);
};

}  // namespace jaxdense
