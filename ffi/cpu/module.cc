// jaxdense._cpu: hands the CPU handlers to Python.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "common/handler.h"
#include "cpu/dispatch.h"
#include "cpu/memory.h"

namespace jaxdense {
namespace {

// Python sets these at import: the threads that the user has chosen, or 0, and the cores' worth of
// time that the process may use.
int chosen = 0, quota = 1 << 30;

struct Cpu {
  using Context = ffi::ThreadPool;
  static constexpr std::initializer_list<ffi::Traits> kTraits = {};

  template <class Args>
  static void Run(const Call& call, const Args& args, ffi::ThreadPool pool) {
    call.ForEachResult(AdviseHugePages);
    // XLA's pool has the size that the user asked for, or with several host devices a larger one.
    const int by_default = Max(1, Min<int>(Min<int>(pool.num_threads(), UsableCores()), quota));
    RunOnCpu(args, Threads{chosen ? chosen : by_default});
  }
};

}  // namespace

NB_MODULE(_cpu, module) {
  nanobind::dict handlers;
#define ADD_HANDLER(name, Args) handlers[#name] = HandlerCapsule<Cpu, Args>();
  JAXDENSE_CPU_TARGETS(ADD_HANDLER)
  Publish(module, handlers);
  module.def("available_instruction_sets", AvailableInstructionSets);
  module.def("select_instruction_set", SelectInstructionSet);
  module.def("selected_instruction_set", SelectedInstructionSet);
  module.attr("activations") = std::vector<std::string>{JAXDENSE_ACTIVATION_NAMES};
  module.attr("losses") = std::vector<std::string>{JAXDENSE_LOSS_NAMES};
  module.attr("why_no_cuda") = JAXDENSE_WHY_NO_CUDA;
  module.def("set_threads", [](int count, int cores) { chosen = count, quota = cores; });
  module.def("workspace_bytes", TotalWorkspaceBytes);
}

}  // namespace jaxdense
