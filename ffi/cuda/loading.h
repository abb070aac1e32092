// CUDA loads a kernel at its first launch, and waits for the device to do so. Beside a running
// collective that can hang, so a program for several GPUs loads all kernels beforehand.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace jaxdense::cuda {

inline void Check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// Loads the kernel on the current device, and lets it have all of a block's shared memory.
template <auto kKernel>
void Load() {
  int device, bytes;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  Check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

// Load, for each kernel that is launched anywhere. Each adds itself as the module is imported.
inline std::vector<void (*)()>& Loaders() {
  static std::vector<void (*)()> loaders;
  return loaders;
}

template <auto kKernel>
inline const bool kIsListed = (Loaders().push_back(Load<kKernel>), true);

}  // namespace jaxdense::cuda
