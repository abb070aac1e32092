#include "cpu/tasks.h"
#include "math/norm.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

// Two passes over a patch: the columns' means, then their squared deviations.
template <class Real>
JAXDENSE_INLINE void MeasurePatch(const StatisticsArgs& args, const Patch& patch, View x) {
  if (patch.rows.size() == 0) return;
  Real* const mean = args.scratch[patch.group].as<Real>() + patch.part * 2 * args.columns;
  const auto sum_into = [&](Real* sums, const auto& term) JAXDENSE_INLINE_LAMBDA {
    __builtin_memset(sums + patch.columns.begin, 0, patch.columns.size() * sizeof(Real));
    for (int64_t row = patch.rows.begin; row < patch.rows.end; ++row) {
      const View values = x + row * args.columns;
      ForVectors<Real>(patch.columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
        Store(sums + j, Load(sums + j, count) + term(Load<Real>(values, j, count), j, count),
              count);
      });
    }
  };
  // Summing distances from the first row keeps the mean's digits when it is large.
  const View first = x + patch.rows.begin * args.columns;
  sum_into(mean, [&](Vec<Real> value, int64_t j, auto count)
                     JAXDENSE_INLINE_LAMBDA { return value - Load<Real>(first, j, count); });
  ForVectors<Real>(patch.columns, [&](int64_t j, auto count) {
    const Vec<Real> distance = Load(mean + j, count) / Real(patch.rows.size());
    Store(mean + j, Load<Real>(first, j, count) + distance, count);
  });
  sum_into(mean + args.columns, [&](Vec<Real> value, int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
    const Vec<Real> deviation = value - Load(mean + j, count);
    return deviation * deviation;
  });
}

template <class Real>
void MergeParts(const StatisticsArgs& args, const Patch& patch) {
  const Real* partials = args.scratch[patch.group].as<Real>();
  ForVectors<Real>(patch.columns, [&](int64_t j, auto count) {
    Statistics<Vec<Real>> all{};
    for (int64_t part = 0; part < args.parts; ++part) {
      const Real* partial = partials + part * 2 * args.columns + j;
      all.Merge({Real(Part(args.rows, args.parts, part).size()), Load(partial, count),
                 Load(partial + args.columns, count)});
    }
    Store(args.mean[patch.group], j, all.mean, count);
    Store(args.var[patch.group], j, all.squares / Real(args.rows), count);
  });
}

}  // namespace

void Run(const StatisticsArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    Patches{args.groups, args.rows, args.columns, args.parts, kSegmentColumns}.ForEach<Real>(
        threads, 10, [&](const Patch& patch) {
          const View x = args.x[patch.group];
          WithTypesOf<Real>({x}, [&](auto typed) { MeasurePatch<Real>(args, patch, typed(x)); });
        });
    Patches{args.groups, 1, args.columns, 1, kSegmentColumns}.ForEach<Real>(
        threads, 10 * args.parts, [&](const Patch& patch) { MergeParts<Real>(args, patch); });
  });
}

void Run(const StatisticsBackwardArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    const Real per_row = Real(1) / args.batch_rows;
    ForEachRow<Real>(threads, args, 10, [&](int64_t group, int64_t row) {
      const int64_t offset = row * args.columns;
      const View x = args.x[group] + offset, direct = args.direct[group] + offset;
      const View dx = args.dx[group] + offset;
      const Real *mean = args.mean[group].as<Real>(), *dmean = args.dmean[group].as<Real>();
      const Real* dvar = args.dvar[group].as<Real>();
      WithTypesOf<Real>({x, direct, dx}, [&](auto typed) {
        ForVectors<Real>({0, args.columns}, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
          const Vec<Real> deviation = Load<Real>(typed(x), j, count) - Load(mean + j, count);
          Store(typed(dx), j,
                StatisticsBackward(Load<Real>(typed(direct), j, count), deviation,
                                   Load(dmean + j, count), Load(dvar + j, count), per_row),
                count);
        });
      });
    });
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
