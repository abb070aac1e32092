// The CUDA kernels' entry points, and their table for a module.
#pragma once

#include <cuda_runtime.h>

#include "common/handler.h"
#include "ops/table.h"

namespace jaxdense::cuda {

#define JAXDENSE_DECLARE_KERNEL(name, Args) void Run(const Args& args, cudaStream_t stream);
JAXDENSE_CUDA_TARGETS(JAXDENSE_DECLARE_KERNEL)
#undef JAXDENSE_DECLARE_KERNEL

template <class Platform>
void AddHandlers(nanobind::module_& module) {
  nanobind::dict handlers;
#define JAXDENSE_ADD_HANDLER(name, Args) handlers[#name] = HandlerCapsule<Platform, Args>();
  JAXDENSE_CUDA_TARGETS(JAXDENSE_ADD_HANDLER)
#undef JAXDENSE_ADD_HANDLER
  Publish(module, handlers);
}

}  // namespace jaxdense::cuda
