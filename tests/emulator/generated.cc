// Takes the place of ffi/cuda/generated.cc. A generated kernel's code is the path of a library.
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <cstring>
#include <stdexcept>
#include <string>

#include "ops/generated/idle.h"
#include "ops/generated/op.h"

namespace jaxdense::cuda {

void Run(const GeneratedArgs& args, cudaStream_t) {
  void* const library = dlopen(std::string(args.code.bytes).c_str(), RTLD_NOW);
  void* const kernel = library ? dlsym(library, std::string(args.code.entry).c_str()) : nullptr;
  if (!kernel) throw std::runtime_error(dlerror());
  cudaLaunchConfig_t config{};
  config.gridDim = args.blocks;
  config.blockDim = args.threads;
  config.dynamicSmemBytes = args.code.shared_bytes;
  cudaError_t error = emulator::AllowSharedBytes(kernel, args.code.shared_bytes);
  const auto argument = args.Argument([](const TensorLayout& layout, TensorMap& map) {
    std::memcpy(&map, &layout, sizeof(layout));
  });
  const auto thread = [&] { reinterpret_cast<void (*)(const void*)>(kernel)(argument.data()); };
  if (!error) error = emulator::Launch(config, kernel, thread, args.cluster * args.together);
  if (error) throw std::runtime_error(std::string("CUDA: ") + error);
}

void Run(const IdleArgs&, cudaStream_t) {}

}  // namespace jaxdense::cuda
