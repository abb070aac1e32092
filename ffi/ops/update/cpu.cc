#include "cpu/epilogues.h"
#include "cpu/shuffle.h"
#include "cpu/tasks.h"
#include "ops/update/op.h"

namespace jaxdense::JAXDENSE_TARGET {

void Run(const UpdateArgs& args, const Threads& threads) {
  const ParameterList& list = args.list;
  const auto size_of = [&](int member) { return list.members[member].w.size; };
  int64_t largest = 0;
  for (int member = 0; member < list.count; ++member) largest = Max(largest, size_of(member));
  const int64_t parts = Min<int64_t>(4 * threads.count, CeilDiv(largest, kItemElements / 4));
  WithReal(list.real, [&](auto zero) {
    using Real = decltype(zero);
    ForEachListPart<Real>(threads, list.groups, list.count, parts, 40, size_of,
                          [&](int64_t group, int member, int64_t, Range span) {
                            if (span.size() == 0 || IsSkipped(list.optimizer, group)) return;
                            const Parameter& p = list.members[member];
                            const Stepper<Real> stepper{
                                {list.optimizer, group, list.IsDecayed(member)},
                                p.w[group].as<Real>(),
                                p.moments[group].as<Real>(),
                                MomentGap(p.moments, list.optimizer)};
                            stepper.Apply(span, p.gradient[group].as<Real>() + span.begin, 256);
                          });
  });
}

void Run(const GradientNormArgs& args, const Threads& threads) {
  const ParameterList& list = args.list;
  const auto size_of = [&](int member) { return list.members[member].w.size; };
  WithReal(list.real, [&](auto zero) {
    using Real = decltype(zero);
    ForEachListPart<Real>(
        threads, list.groups, list.count, args.parts, 8, size_of,
        [&](int64_t group, int member, int64_t part, Range span) {
          const GradientTerms<Real> terms(list.optimizer, group, list.IsDecayed(member));
          const Real* w = list.members[member].w[group].as<Real>();
          const Real* gradient = list.members[member].gradient[group].as<Real>();
          args.scratch[group].as<Real>()[member * args.parts + part] =
              SumOver<Real>(span, [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
                const Vec<Real> g = terms.Apply(Load(gradient + i, count), Load(w + i, count));
                return g * g;
              });
        });
    for (int64_t group = 0; group < list.groups; ++group) {
      const Real* partials = args.scratch[group].as<Real>();
      *args.squares[group].as<Real>() = SumOver<Real>(
          {0, args.scratch.size}, [&](int64_t i, auto count) { return Load(partials + i, count); });
    }
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
