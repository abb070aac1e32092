#include "cpu/dispatch.h"

#include <atomic>
#include <iterator>
#include <stdexcept>

#if defined(JAXDENSE_HAS_AVX512)
#define JAXDENSE_INSTRUCTION_SETS(X) X(baseline) X(avx2) X(avx512)
#elif defined(__x86_64__)
#define JAXDENSE_INSTRUCTION_SETS(X) X(baseline) X(avx2)
#elif defined(__aarch64__)
#define JAXDENSE_INSTRUCTION_SETS(X) X(baseline) X(neon)
#else
#define JAXDENSE_INSTRUCTION_SETS(X) X(baseline)
#endif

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

// Each instruction set includes the one before it, so a count says which can run.
int CountAvailable() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return 2;
  }
#endif
  return std::size(kNames);
}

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
