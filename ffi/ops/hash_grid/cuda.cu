// Both passes are bound by the sectors that the second-level cache can serve. So the blocks go
// through the levels in order, which keeps a level in that cache, and neighbouring lanes take what
// mostly shares a sector: the features, and the two sides of a cell along the first axis.
//
// The table's gradient is summed by atomics in 64-bit fixed point, which no order can change. One
// launch adds up a few levels in one half of the scratch, while it empties the other half.
#include "cuda/launch.h"
#include "cuda/quad.h"
#include "ops/hash_grid/cell.h"

namespace jaxdense::cuda {
namespace {

using Word = unsigned long long;

// A thread's row, the side of the cell that it takes, and its first feature. It goes on through
// every kFeatureLanes-th.
template <int kFeatureLanes>
struct Share {
  static constexpr int kRows = kThreads / 2 / kFeatureLanes;  // of a block

  int64_t row;
  int side = threadIdx.x / kFeatureLanes % 2, feature = threadIdx.x % kFeatureLanes;

  JAXDENSE_FORMULA explicit Share(int64_t block)
      : row(block * kRows + threadIdx.x / 2 / kFeatureLanes) {}
};

// A block takes so many reads of a row: as a rule one for each level. They share the loads of x,
// and the sectors of y.
constexpr int kReads = 4;

// A read is of kWidth features.
template <class Real, int kDimensions, int kWidth>
JAXDENSE_KERNEL(kThreads) Gather(const __grid_constant__ HashGridArgs args) {
  struct alignas(sizeof(Real) * kWidth) Features {
    Real values[kWidth];
  };
  constexpr int kColumns = kReads * kWidth, kOwn = kColumns / 2;
  const HashGrid& grid = args.grid;
  const int columns = grid.columns();
  BlockNumber block;
  const Share<1> share(block.Take(CeilDiv(grid.rows, Share<1>::kRows)));
  const int first = block.Take(CeilDiv(columns, kColumns)) * kColumns;
  const int64_t group = block.rest(), row = Min(share.row, grid.rows - 1);
  Real x[kDimensions], sums[kColumns] = {};
  JAXDENSE_UNROLL
  for (int d = 0; d < kDimensions; ++d) x[d] = grid.x[group].as<Real>()[row * kDimensions + d];
  int level = first / grid.features, feature = first % grid.features;
  JAXDENSE_UNROLL
  for (int read = 0; read < kReads; ++read) {
    if (level == grid.count) break;
    const GridCell<Real, kDimensions> cell(grid.levels[level], grid.smoothstep, x);
    const Real* const table = args.table[group].as<Real>() + feature;
    JAXDENSE_UNROLL
    for (int pair = 0; pair < cell.kCorners; pair += 2) {
      const int corner = pair + share.side;
      const auto entry =
          *reinterpret_cast<const Features*>(table + cell.Entry(corner) * grid.features);
      JAXDENSE_UNROLL
      for (int i = 0; i < kWidth; ++i)
        sums[read * kWidth + i] += cell.Weight(corner) * entry.values[i];
    }
    if ((feature += kWidth) == grid.features) feature = 0, ++level;
  }
  // Each side finishes half of the columns.
  Quad<Real> own{};
  JAXDENSE_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    own[i] = (share.side ? sums[kOwn + i] : sums[i]) +
             __shfl_xor_sync(~0u, share.side ? sums[i] : sums[kOwn + i], 1);
  }
  const int column = first + share.side * kOwn;
  if (share.row < grid.rows)
    Store(args.y[group] + row * columns, Place(column, Min(column + kOwn, columns)), own);
}

// What one launch does, in numbers of the table.
struct Turn {
  int first_level, levels;  // that it adds up
  Range emptied;            // by writing it to dtable
  int half;                 // of the scratch, that it adds to
  bool is_first;            // then it only zeroes the scratch

  static constexpr int kEach = 8;  // numbers that a thread empties
  JAXDENSE_INLINE int64_t emptiers() const { return CeilDiv(emptied.size(), kEach * kThreads); }
};

// Sums count 2^-exponent, and stay below 2^61. Their lowest bit marks one that is not finite.
template <class Real>
JAXDENSE_FORMULA int FixedExponent(const HashGridBackwardArgs& args, int64_t group) {
  int exponent;
  frexp(double(*args.largest[group].as<Real>()) * double(args.grid.rows), &exponent);
  return 60 - exponent;
}

JAXDENSE_FORMULA float Scaled(float x, int exponent) { return ldexpf(x, exponent); }
JAXDENSE_FORMULA double Scaled(double x, int exponent) { return ldexp(x, exponent); }

template <class Real>
JAXDENSE_FORMULA void Empty(const HashGridBackwardArgs& args, const Turn& turn, int64_t group,
                            int64_t block, Word* sums) {
  const int exponent = FixedExponent<Real>(args, group);
  const int64_t first = block * Turn::kEach * kThreads + threadIdx.x;
  Word words[Turn::kEach];
  JAXDENSE_UNROLL
  for (int i = 0; i < Turn::kEach; ++i) {
    const int64_t at = first + i * kThreads;
    words[i] = !turn.is_first && at < turn.emptied.size() ? sums[at] : 1;
  }
  JAXDENSE_UNROLL
  for (int i = 0; i < Turn::kEach; ++i) {
    const int64_t at = first + i * kThreads;
    if (at >= turn.emptied.size()) return;
    if (words[i]) sums[at] = 0;
    if (turn.is_first) continue;
    args.dtable[group].as<Real>()[turn.emptied.begin + at] =
        words[i] & 1 ? Real(__builtin_nan("")) : Scaled(Real(int64_t(words[i])), -exponent - 1);
  }
}

template <class Real, int kDimensions, int kFeatureLanes>
JAXDENSE_KERNEL(kThreads) Scatter(const __grid_constant__ HashGridBackwardArgs args, Turn turn) {
  const HashGrid& grid = args.grid;
  const uint32_t across = CeilDiv(grid.rows, Share<kFeatureLanes>::kRows);
  const uint32_t adders = across * turn.levels, emptiers = turn.emptiers();
  BlockNumber block;
  const uint32_t own = block.Take(adders + emptiers);
  const int64_t group = block.rest(), half = args.scratch.size / 4;
  Word* const scratch = args.scratch[group].as<Word>();
  // The two kinds of blocks are mixed evenly, since they wait for different things.
  const uint32_t emptied = uint64_t{own} * emptiers / (adders + emptiers);
  if (uint64_t{own + 1} * emptiers / (adders + emptiers) > emptied)
    return Empty<Real>(args, turn, group, emptied,
                       scratch + (turn.is_first ? 0 : !turn.half * half));

  const Share<kFeatureLanes> share((own - emptied) / turn.levels);
  if (share.row >= grid.rows) return;
  const int level = turn.first_level + (own - emptied) % turn.levels;
  const int exponent = FixedExponent<Real>(args, group);
  const GridCell<Real, kDimensions> cell(grid.levels[level], grid.smoothstep,
                                         grid.x[group].as<Real>() + share.row * kDimensions);
  const int64_t offset = turn.half * half - grid.Start(turn.first_level);
#pragma unroll 1
  for (int f = share.feature; f < grid.features; f += kFeatureLanes) {
    const int64_t column = share.row * grid.columns() + level * grid.features + f;
    const Real gradient = Scaled(LoadOne<Real>(args.dy[group], column), exponent);
    JAXDENSE_UNROLL
    for (int pair = 0; pair < cell.kCorners; pair += 2) {
      Word* const sum = scratch + (offset + cell.Entry(pair + share.side) * grid.features + f);
      const Real term = cell.Weight(pair + share.side) * gradient;
      if (Abs(term) < Real(0x1p61)) {
        atomicAdd(sum, Word(2 * llrint(term)));
      } else {
        atomicOr(sum, Word{1});
      }
    }
  }
}

template <class Real, int kDimensions, int kFeatureLanes>
void SumByLevels(const HashGridBackwardArgs& args, cudaStream_t stream) {
  const HashGrid& grid = args.grid;
  const auto launch = [&](const Turn& turn) {
    const int64_t adders = turn.levels * CeilDiv(grid.rows, Share<kFeatureLanes>::kRows);
    Launch<Scatter<Real, kDimensions, kFeatureLanes>>({grid.groups * (adders + turn.emptiers())},
                                                      stream, args, turn);
  };
  launch({0, 0, {0, args.scratch.size / 2}, 0, true});
  Range added{0, 0};
  for (int first = 0, half = 0; first < grid.count || added.size(); half = !half) {
    int end = first;
    while (end < grid.count && grid.Start(end + 1) - added.end <= args.scratch.size / 4) ++end;
    launch({first, end - first, added, half, false});
    added = {added.end, grid.Start(end)}, first = end;
  }
}

template <class Real, int kDimensions>
struct BackToPoints {
  HashGridBackwardArgs args;

  JAXDENSE_FORMULA void operator()(int64_t group, int64_t row) const {
    const View dy = args.dy[group] + row * args.grid.columns();
    BackToPoint<Real, kDimensions>(args, group, row,
                                   [&](int column) { return LoadOne<Real>(dy, column); });
  }
};

}  // namespace

void Run(const HashGridArgs& args, cudaStream_t stream) {
  const HashGrid& grid = args.grid;
  const auto blocks = [&](int width) {
    return Grid{grid.groups * CeilDiv(grid.columns(), kReads * width) *
                CeilDiv(grid.rows, Share<1>::kRows)};
  };
  WithGrid(grid, [&](auto zero, auto dimensions) {
    using Real = decltype(zero);
    constexpr int kDimensions = decltype(dimensions)::value;
    if (grid.features % 2 || !IsAligned(args.table.data, 16))
      return Launch<Gather<Real, kDimensions, 1>>(blocks(1), stream, args);
    Launch<Gather<Real, kDimensions, 2>>(blocks(2), stream, args);
  });
}

void Run(const HashGridBackwardArgs& args, cudaStream_t stream) {
  const HashGrid& grid = args.grid;
  if (args.dtable && !args.scratch) Refuse("a GPU needs 'largest' and 'scratch' for 'dtable'");
  WithGrid(grid, [&](auto zero, auto dimensions) {
    using Real = decltype(zero);
    constexpr int kDimensions = decltype(dimensions)::value;
    if (args.dx)
      return LaunchItems(BackToPoints<Real, kDimensions>{args}, grid.groups, grid.rows, stream);
    if (grid.features % 4 == 0) return SumByLevels<Real, kDimensions, 4>(args, stream);
    SumByLevels<Real, kDimensions, 2>(args, stream);
  });
}

}  // namespace jaxdense::cuda
