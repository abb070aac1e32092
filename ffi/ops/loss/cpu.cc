#include "ops/loss/cpu.h"

#include "cpu/memory.h"
#include "cpu/tasks.h"

namespace jaxdense::JAXDENSE_TARGET {

void Run(const LossArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    ForEachRow<Real>(threads, args, 50, [&](int64_t group, int64_t row) {
      const int64_t offset = row * args.columns;
      const View gradient = args.gradient[group] + offset;
      const bool converts = gradient && gradient.dtype != args.real;
      Real* const slopes =
          converts ? Workspace<Real>(WorkspaceUse::kRow, args.columns) : gradient.as<Real>();
      const Real loss =
          LossOfRow(args.options, group, row, args.columns, args.outputs[group] + offset, slopes,
                    args.StatisticsOf(group, row).as<Real>());
      if (args.losses) args.losses[group].as<Real>()[row] = loss;
      if (converts) Convert<Real>(ViewOf(slopes), gradient, args.columns);
    });
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
