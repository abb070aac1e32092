// The optimiser step on stored gradients, for many parameters in one call, and their global norm.
#pragma once

#include "common/options.h"

namespace jaxdense {

// Three buffers for each of 32 parameters stay within the 4 KiB of a CUDA kernel's arguments.
inline constexpr int kMaxParameters = 32;

struct Parameter {
  Buffer w, gradient;
  Buffer moments;  // its rows have one length, also where several parameters share the buffer
};

struct ParameterList {
  int64_t groups;
  DType real;
  OptimizerOptions optimizer;
  int count;
  uint32_t decayed;  // bit i: L1, L2 and weight decay touch parameter i
  Parameter members[kMaxParameters];

  JAXDENSE_INLINE bool IsDecayed(int index) const { return decayed >> index & 1; }
};

struct UpdateArgs {
  ParameterList list;

  static UpdateArgs Parse(Call& call);
};

// The sum of squares of the gradients as the global clip sees them: regularised and clamped.
struct GradientNormArgs {
  ParameterList list;
  Buffer squares;
  int64_t parts;
  Buffer scratch;  // [count, parts]

  static GradientNormArgs Parse(Call& call);
};

}  // namespace jaxdense
