#include "cpu/threads.h"
#include "math/counters.h"
#include "math/threefry.h"
#include "ops/counters/op.h"

namespace jaxdense::JAXDENSE_TARGET {

void Run(const CountArgs& args, const Threads&) {
  for (int64_t group = 0; group < args.groups; ++group) {
    const int32_t step = NextStep(*args.step[group].as<int32_t>());
    *args.new_skipped[group].as<int32_t>() =
        NextSkipped(*args.skipped[group].as<int32_t>(), step, *args.finite[group].as<bool>());
    *args.new_step[group].as<int32_t>() = step;
  }
}

void Run(const FoldInArgs& args, const Threads&) {
  for (int64_t group = 0; group < args.groups; ++group) {
    *args.folded[group].as<Seed>() =
        FoldIn(*args.seed[group].as<Seed>(), *args.step[group].as<uint32_t>());
  }
}

}  // namespace jaxdense::JAXDENSE_TARGET
