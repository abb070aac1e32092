// A training step's scalars. XLA takes longer to compile them for a CPU than all the rest of a
// small step, so they have kernels there.
#pragma once

#include "common/options.h"

namespace jaxdense {

// Counts a step, and a skipped one unless it was finite.
struct CountArgs {
  int64_t groups;
  Buffer step, skipped, finite, new_step, new_skipped;

  static CountArgs Parse(Call& call);
};

// folded = jax.random.fold_in(seed, step).
struct FoldInArgs {
  int64_t groups;
  Buffer seed, step, folded;

  static FoldInArgs Parse(Call& call);
};

}  // namespace jaxdense
