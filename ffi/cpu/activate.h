// An activation on a run of elements. As a loop of its own it keeps its constants in registers, and
// is compiled once for all kernels.
#pragma once

#include "common/options.h"

namespace jaxdense::JAXDENSE_TARGET {

// y = activation(x). y may be x.
template <class Real>
void ActivateRun(const ActivationOptions& options, int64_t size, View x, View y);

// dx = dy * activation'(x). dx may be dy.
template <class Real>
void ActivateRunBackward(const ActivationOptions& options, int64_t size, View x, View dy, View dx);

}  // namespace jaxdense::JAXDENSE_TARGET
