// The kernels of each instruction set, and the choice among them at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/threads.h"
#include "ops/table.h"

namespace jaxdense {

// The instruction sets that this build has and this processor runs, the slowest first.
// If there is none, nothing else here may be called.
std::vector<std::string> AvailableInstructionSets();
// Chooses one of them for the whole process. The fastest is chosen at first.
void SelectInstructionSet(const std::string& name);
std::string SelectedInstructionSet();

#define JAXDENSE_DECLARE_KERNEL(name, Args) void RunOnCpu(const Args& args, const Threads& threads);
JAXDENSE_CPU_TARGETS(JAXDENSE_DECLARE_KERNEL)
#undef JAXDENSE_DECLARE_KERNEL

}  // namespace jaxdense
