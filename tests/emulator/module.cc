// jaxdense._cuda_emulated: the CUDA handlers as CPU handlers, and a kernel that can make mistakes.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cuda/kernels.h"
#include "cuda/launch.h"
#include "cuda/quad.h"

namespace jaxdense::cuda {
namespace {

struct Emulated {
  using Context = ffi::ThreadPool;
  static constexpr std::initializer_list<ffi::Traits> kTraits = {};

  template <class Args>
  static void Run(const Call&, const Args& args, ffi::ThreadPool) {
    cuda::Run(args, nullptr);
  }
};

constexpr int kQuads = 64;

// Reverses the order of kQuads quads by way of shared memory.
void Reverse(const std::string* mistake, const float* from, float* to) {
  float* const shared = reinterpret_cast<float*>(SharedMemory());
  const int mine = 4 * threadIdx.x, other = 4 * (kQuads - 1) - mine;
  if (*mistake != "unwritten read" || mine > 0) CopyAsync<16>(shared + mine, from + mine, true);
  CommitCopies();
  if (*mistake != "missing wait") WaitForCopies<0>();
  if (*mistake == "early return" && mine == 0) return;
  if (*mistake == "partial shuffle" && mine > 0) __shfl_xor_sync(~0u, 0, 1);
  if (*mistake == "shared overrun") shared[4 * kQuads] = 0;
  if (*mistake != "missing barrier") __syncthreads();
  const float4 quad = *reinterpret_cast<float4*>(shared + other + (*mistake == "misaligned load"));
  *reinterpret_cast<float4*>(to + mine) = quad;
}

std::vector<float> RunReverse(const std::string& mistake) {
  alignas(16) float from[4 * kQuads], to[4 * kQuads] = {};
  for (int i = 0; i < 4 * kQuads; ++i) from[i] = i;
  const Grid grid{mistake == "no blocks" ? 0 : 1, mistake == "too many threads" ? 1025 : kQuads,
                  mistake == "too much shared memory" ? 100 << 10 : static_cast<int>(sizeof(from))};
  Launch<Reverse>(grid, nullptr, &mistake, &from[0], &to[0]);
  return {to, to + 4 * kQuads};
}

}  // namespace

NB_MODULE(_cuda_emulated, module) {
  AddHandlers<Emulated>(module);
  module.attr("compiler") = JAXDENSE_COMPILER;
  module.attr("headers") = JAXDENSE_EMULATOR_HEADERS;
  module.def("reverse", RunReverse);
}

}  // namespace jaxdense::cuda
