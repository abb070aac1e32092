// A call that leaves `y` as it is. XLA makes a CUDA graph only of enough calls, and counts these.
#pragma once

#include "common/call.h"

namespace jaxdense {

struct IdleArgs {
  static IdleArgs Parse(Call& call) {
    call.InPlace("y", call.SizeOf("y"), kFloating);
    return {};
  }
};

}  // namespace jaxdense
