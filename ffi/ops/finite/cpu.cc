#include "cpu/shuffle.h"
#include "cpu/tasks.h"
#include "math/finite.h"

namespace jaxdense::JAXDENSE_TARGET {

void Run(const FiniteArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    const auto largest_of = [](View values, Range span) {
      return WithTypesOf<Real>({values}, [&](auto typed) {
        return MaxOver<Real>(span, [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
          return Magnitude(Load<Real>(typed(values), i, count));
        });
      });
    };
    ForEachListPart<Real>(
        threads, args.groups, args.count, args.parts, 8,
        [&](int member) { return args.arrays[member].size; },
        [&](int64_t group, int member, int64_t part, Range span) {
          args.scratch[group].as<Real>()[member * args.parts + part] =
              Max<Real>(0, largest_of(args.arrays[member][group], span));
        });
    for (int64_t group = 0; group < args.groups; ++group) {
      Real largest[kMaxChecked];
      for (int member = 0; member < args.count; ++member) {
        largest[member] = largest_of(args.scratch[group] + member * args.parts, {0, args.parts});
      }
      *args.finite[group].as<bool>() = AllFinite(args, group, largest);
    }
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
