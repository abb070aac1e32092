#include "ops/loss/cpu.h"

#include "cpu/tasks.h"

namespace jaxdense::JAXDENSE_TARGET {

void Run(const LossArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    ForEachRow<Real>(threads, args, 50, [&](int64_t group, int64_t row) {
      const int64_t offset = row * args.columns;
      args.losses[group].as<Real>()[row] =
          LossOfRow(args.options, group, row, args.columns, args.outputs[group] + offset,
                    (args.gradient[group] + offset).as<Real>());
    });
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
