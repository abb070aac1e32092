#include "cpu/dispatch.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <stdexcept>
#include <string_view>

#include "instruction_sets.h"  // written by cmake/Kernels.cmake

namespace jaxdense {

#define DECLARE_KERNEL(name, Args) void Run(const Args&, const Threads&);
#define DECLARE_KERNELS(isa)           \
  namespace isa {                      \
  JAXDENSE_CPU_TARGETS(DECLARE_KERNEL) \
  }
JAXDENSE_INSTRUCTION_SETS(DECLARE_KERNELS)

namespace {

#define NAME_OF(isa) #isa,
constexpr const char* kNames[] = {JAXDENSE_INSTRUCTION_SETS(NAME_OF)};

bool CanRun([[maybe_unused]] std::string_view name) {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (name == "baseline") return true;
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return false;
  return name == "avx2" ||
         (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"));
#else
  return true;
#endif
}

// Each instruction set includes the one before it, so a count says which can run.
int CountAvailable() { return std::count_if(std::begin(kNames), std::end(kNames), CanRun); }

std::atomic<int> selected{CountAvailable() - 1};

}  // namespace

std::vector<std::string> AvailableInstructionSets() { return {kNames, kNames + CountAvailable()}; }

void SelectInstructionSet(const std::string& name) {
  for (int i = 0; i < CountAvailable(); ++i) {
    if (name == kNames[i]) return selected.store(i);
  }
  throw std::invalid_argument("this machine cannot run the instruction set '" + name + "'");
}

std::string SelectedInstructionSet() { return kNames[selected]; }

#define KERNEL_OF(isa) isa::Run,
#define DEFINE_DISPATCH(name, Args)                                              \
  void RunOnCpu(const Args& args, const Threads& threads) {                      \
    using Kernel = void (*)(const Args&, const Threads&);                        \
    static constexpr Kernel kKernels[] = {JAXDENSE_INSTRUCTION_SETS(KERNEL_OF)}; \
    kKernels[selected](args, threads);                                           \
  }
JAXDENSE_CPU_TARGETS(DEFINE_DISPATCH)

}  // namespace jaxdense
