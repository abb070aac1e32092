// For each coordinate x, then each f < count: sin(2^f pi x) and cos(2^f pi x). Given their gradient
// `dy`, it is the backward pass.
#pragma once

#include "common/buffer.h"

namespace jaxdense {

class Call;

inline constexpr int kMaxFrequencies = 64;

struct FrequenciesArgs {
  int64_t groups, coordinates;  // of all rows
  int count;
  Buffer x;  // in the arithmetic type, like dx
  Buffer y, dy, dx;

  static FrequenciesArgs Parse(Call& call);
};

}  // namespace jaxdense
