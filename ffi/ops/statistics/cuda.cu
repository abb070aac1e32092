// A block measures a strip of columns over one part of the rows; a second launch merges the parts.
#include "cuda/quad.h"
#include "cuda/reduce.h"
#include "math/norm.h"

namespace jaxdense::cuda {
namespace {

template <class Real>
JAXDENSE_FORMULA void StoreStatistics(const StatisticsArgs& args, int64_t group, int64_t column,
                                      const Statistics<Real>& all) {
  args.mean[group].as<Real>()[column] = all.mean;
  args.var[group].as<Real>()[column] = all.squares / Real(args.rows);
}

template <class Real>
JAXDENSE_KERNEL(kThreads) MeasureParts(const __grid_constant__ StatisticsArgs args,
                                       ColumnStrips strips) {
  BlockNumber block;
  const int64_t strip = block.Take(strips.count);
  const int64_t part = block.Take(args.parts);
  const int64_t group = block.rest();
  const View x = args.x[group];
  strips.Reduce<Statistics<Real>>(
      strip, Part(args.rows, args.parts, part), args.columns,
      [&](int64_t row, int64_t column) {
        return Statistics<Real>{1, LoadOne<Real>(x, row * args.columns + column), 0};
      },
      [&](int64_t column, const Statistics<Real>& statistics) {
        if (args.parts == 1) return StoreStatistics(args, group, column, statistics);
        Real* const partial = args.scratch[group].as<Real>() + part * 2 * args.columns + column;
        partial[0] = statistics.mean;
        partial[args.columns] = statistics.squares;
      });
}

template <class Real>
JAXDENSE_KERNEL(kThreads) MergeParts(const __grid_constant__ StatisticsArgs args,
                                     ColumnStrips strips) {
  BlockNumber block;
  const int64_t strip = block.Take(strips.count), group = block.rest();
  strips.Reduce<Statistics<Real>>(
      strip, {0, args.parts}, args.columns,
      [&](int64_t part, int64_t column) {
        const Real* partial = args.scratch[group].as<Real>() + part * 2 * args.columns + column;
        return Statistics<Real>{Real(Part(args.rows, args.parts, part).size()), partial[0],
                                partial[args.columns]};
      },
      [&](int64_t column, const Statistics<Real>& all) {
        StoreStatistics(args, group, column, all);
      });
}

template <class Real>
struct Backward {
  StatisticsBackwardArgs args;

  JAXDENSE_FORMULA void operator()(int64_t group, int64_t item) const {
    const int64_t quads = CeilDiv(args.columns, 4), offset = item / quads * args.columns;
    const Place place(item % quads * 4, args.columns);
    const auto load = [&](View from) { return Load<Real>(from, place); };
    const Quad<Real> x = load(args.x[group] + offset), mean = load(args.mean[group]);
    const Quad<Real> dmean = load(args.dmean[group]), dvar = load(args.dvar[group]);
    Quad<Real> dx = load(args.direct[group] + offset);
    JAXDENSE_FOR_QUAD(i)
      dx[i] =
          StatisticsBackward(dx[i], x[i] - mean[i], dmean[i], dvar[i], 1 / Real(args.batch_rows));
    Store(args.dx[group] + offset, place, dx);
  }
};

}  // namespace

void Run(const StatisticsArgs& args, cudaStream_t stream) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    const ColumnStrips of_rows(args.rows / args.parts, args.columns),
        of_parts(args.parts, args.columns);
    Launch<MeasureParts<Real>>(of_rows.GridFor<Statistics<Real>>(args.groups * args.parts), stream,
                               args, of_rows);
    if (args.parts == 1) return;
    Launch<MergeParts<Real>>(of_parts.GridFor<Statistics<Real>>(args.groups), stream, args,
                             of_parts);
  });
}

void Run(const StatisticsBackwardArgs& args, cudaStream_t stream) {
  WithReal(args.real, [&](auto zero) {
    LaunchItems(Backward<decltype(zero)>{args}, args.groups, args.rows * CeilDiv(args.columns, 4),
                stream);
  });
}

}  // namespace jaxdense::cuda
