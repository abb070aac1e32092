// Rows go through one level at a time, in runs whose entries are all asked for before one is used.
// One task sums a level's gradient, row after row, so that needs no fixed point.
#include "cpu/tasks.h"
#include "ops/hash_grid/cell.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

constexpr int64_t kRun = 16, kRowsOfTask = 2048;

double CostOf(const HashGrid& grid) {
  return 20.0 * grid.groups * grid.rows * (grid.columns() << grid.dimensions);
}

// Calls visit(the row's features in y or dy, its corners' entries in `table`, their weights).
template <class Real, int kDimensions, class Visit>
JAXDENSE_INLINE void ForCells(const HashGrid& grid, int64_t group, int level, Range rows,
                              Real* table, const Visit& visit) {
  constexpr int kCorners = 1 << kDimensions;
  const Real* const x = grid.x[group].as<Real>();
  const GridLevel own = grid.levels[level];
  const int64_t features = grid.features;
  Real *entries[kRun][kCorners], weights[kRun][kCorners];
  for (int64_t first = rows.begin; first < rows.end; first += kRun) {
    const int64_t count = Min(kRun, rows.end - first);
    for (int64_t i = 0; i < count; ++i) {
      const GridCell<Real, kDimensions> cell(own, grid.smoothstep, x + (first + i) * kDimensions);
#pragma GCC unroll 16
      for (int corner = 0; corner < kCorners; ++corner) {
        entries[i][corner] = table + cell.Entry(corner) * features;
        weights[i][corner] = cell.Weight(corner);
        __builtin_prefetch(entries[i][corner]);
      }
    }
    for (int64_t i = 0; i < count; ++i)
      visit((first + i) * grid.columns() + level * features, entries[i], weights[i]);
  }
}

template <class Real>
JAXDENSE_INLINE Real Get(View from, int64_t index) {
  return from.dtype == kTypeOf<Real> ? from.as<Real>()[index] : LoadMixed<Real>(from + index, 1)[0];
}

template <class Real>
JAXDENSE_INLINE void Set(View to, int64_t index, Real value) {
  if (to.dtype != kTypeOf<Real>) return StoreMixed<Real>(to + index, Splat<Vec<Real>>(value), 1);
  to.as<Real>()[index] = value;
}

// Calls body(group, rows).
template <class Body>
void ForRowsOf(const HashGrid& grid, const Threads& threads, const Body& body) {
  const int64_t parts = Max<int64_t>(threads.For(CostOf(grid)), grid.rows / kRowsOfTask);
  ParallelFor(threads, grid.groups * parts, CostOf(grid),
              [&](int64_t item) { body(item / parts, Part(grid.rows, parts, item % parts)); });
}

template <class Real, int kDimensions>
void Gather(const HashGridArgs& args, const Threads& threads) {
  const HashGrid& grid = args.grid;
  ForRowsOf(grid, threads, [&](int64_t group, Range rows) {
    const View y = args.y[group];
    for (int level = 0; level < grid.count; ++level) {
      ForCells<Real, kDimensions>(grid, group, level, rows, args.table[group].as<Real>(),
                                  [&](int64_t place, Real* const* entries, const Real* weights)
                                      JAXDENSE_INLINE_LAMBDA {
                                        for (int f = 0; f < grid.features; ++f) {
                                          Real sum = 0;
#pragma GCC unroll 16
                                          for (int i = 0; i < 1 << kDimensions; ++i)
                                            sum += weights[i] * entries[i][f];
                                          Set(y, place + f, sum);
                                        }
                                      });
    }
  });
}

template <class Real, int kDimensions>
void Scatter(const HashGridBackwardArgs& args, const Threads& threads) {
  const HashGrid& grid = args.grid;
  ParallelFor(
      threads, grid.groups * grid.count, CostOf(grid) + args.dtable.size, [&](int64_t item) {
        const int64_t group = item / grid.count, level = item % grid.count,
                      start = grid.Start(level);
        Real* const sums = args.dtable[group].as<Real>();
        const View dy = args.dy[group];
        __builtin_memset(sums + start, 0, (grid.Start(level + 1) - start) * sizeof(Real));
        ForCells<Real, kDimensions>(grid, group, level, {0, grid.rows}, sums,
                                    [&](int64_t place, Real* const* entries, const Real* weights)
                                        JAXDENSE_INLINE_LAMBDA {
                                          for (int f = 0; f < grid.features; ++f) {
                                            const Real gradient = Get<Real>(dy, place + f);
#pragma GCC unroll 16
                                            for (int i = 0; i < 1 << kDimensions; ++i)
                                              entries[i][f] += weights[i] * gradient;
                                          }
                                        });
      });
}

template <class Real, int kDimensions>
void BackToPoints(const HashGridBackwardArgs& args, const Threads& threads) {
  ForRowsOf(args.grid, threads, [&](int64_t group, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const View dy = args.dy[group] + row * args.grid.columns();
      BackToPoint<Real, kDimensions>(args, group, row,
                                     [&](int column) { return Get<Real>(dy, column); });
    }
  });
}

}  // namespace

void Run(const HashGridArgs& args, const Threads& threads) {
  WithGrid(args.grid, [&](auto zero, auto dimensions) {
    Gather<decltype(zero), dimensions.value>(args, threads);
  });
}

void Run(const HashGridBackwardArgs& args, const Threads& threads) {
  WithGrid(args.grid, [&](auto zero, auto dimensions) {
    if (args.dx) return BackToPoints<decltype(zero), dimensions.value>(args, threads);
    Scatter<decltype(zero), dimensions.value>(args, threads);
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
