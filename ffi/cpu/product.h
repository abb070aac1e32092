// The blocked matrix product, with its loaders and its epilogue as parameters.
//
// A task owns a block of C. For each block of the depth it packs B into panels that stay in the
// second-level cache, and runs every tile of its rows over them. A row of finished tiles goes
// to the epilogue while it is still in the first-level cache, so C itself need never be stored.
//
// A problem is a class with these members, for one group:
//   Rows<Real> LoadA(Range rows, Range depth, Real* buffer) const;
//   PanelsOfB<Real> LoadB(Range depth, Range columns, bool in_place, Real* buffer) const;
//   Region RegionOfA(Range rows, Range depth, bool is_new) const;  // what is worth prefetching
//   Region RegionOfB(Range depth, Range columns) const;
//   void PrefetchC(Range rows, Range columns, Prefetcher& prefetcher) const;
//   Sums<Real> HomeOf(int64_t row, int64_t column) const;  // for the finished sums; may be null
//   void Finish(Range rows, Range columns, Real* sums, int64_t stride) const;
#pragma once

#include "cpu/factors.h"
#include "cpu/memory.h"
#include "cpu/prefetch.h"
#include "cpu/threads.h"

namespace jaxdense::JAXDENSE_TARGET {

// Tiles of less depth are over too soon to prefetch anything.
inline constexpr int kShallowDepth = 32;

struct ProductShape {
  int64_t groups, m, n, k;
  int64_t splits = 1;
  Buffer scratch = {};       // [splits, m, n]
  bool stream_b = false;     // B can be read where it lies, row after row
  bool a_is_costly = false;  // to load, so tasks should not repeat that
};

// The sizes of a task's blocks. They change no bit of the result, so they may follow the machine.
struct Blocking {
  int64_t rows, columns, depth;
  bool b_in_place;
};

Blocking ChooseBlocking(const ProductShape& shape, int64_t element_bytes, int threads);

// What one task sums.
struct Block {
  int64_t group, split;
  Range rows, columns, depth;
};

// Sums one block of C, and hands each finished row of tiles to finish(rows, columns, sums, stride).
// `is_whole` says that the block has all the depth, and `has_b`
// that the thread's panels are this block's already. `next` is its likely next block.
template <class Real, class Problem, class Finish>
void MultiplyBlock(const Problem& problem, const Blocking& blocking, const Block& block, bool has_b,
                   const Block& next, bool is_whole, const Finish& finish) {
  constexpr int kColumns = kTileColumns<Real>;
  const Range rows = block.rows, columns = block.columns;
  const int64_t width = RoundUp(columns.size(), kColumns);
  const int64_t steps = Max<int64_t>(1, CeilDiv(block.depth.size(), blocking.depth));
  const int64_t panel_size = blocking.depth * width;
  const int64_t strip_size = kStripRows * StripStride<Real>(blocking.depth);
  const int64_t sums_size = (steps > 1 || blocking.b_in_place ? blocking.rows : kTileRows) * width;
  Real* const panels = Workspace<Real>(WorkspaceUse::kProduct, panel_size + strip_size + sums_size);
  Real* const strip = panels + panel_size;
  const auto depth_of = [&](const Block& of, int64_t step) {
    return Slice(of.depth, blocking.depth, step);
  };

  for (int64_t step = 0; step < steps; ++step) {
    const Range ks = depth_of(block, step);
    const bool last = step + 1 == steps;
    Real* sums = strip + strip_size;
    const auto destination_of = [&](int64_t row) {
      const bool goes_home = last && is_whole && columns.size() % kLanes<Real> == 0;
      const Sums<Real> home = goes_home ? problem.HomeOf(row, columns.begin) : Sums<Real>{};
      return home.data ? home : Sums<Real>{sums, width};
    };
    if (blocking.b_in_place) {  // few rows, and nothing to prefetch
      const PanelsOfB<Real> b = problem.LoadB(ks, columns, true, panels);
      for (int64_t first = rows.begin; first < rows.end; first += kStripRows) {
        const Range strip_rows{first, Min(rows.end, first + kStripRows)};
        const Sums<Real> to = destination_of(first);
        MultiplyInCache<Real>(strip_rows.size(), columns.size(), ks.size(),
                              problem.LoadA(strip_rows, ks, strip), b, step > 0 ? sums : nullptr,
                              width, to.data, to.stride);
        if (last) finish(strip_rows, columns, to.data, to.stride);
        sums += kStripRows * width;
      }
      continue;
    }
    if (!has_b || steps > 1) problem.LoadB(ks, columns, false, panels);
    const Block& coming = last ? next : block;
    const Range coming_ks = depth_of(coming, last ? 0 : step + 1);
    const bool keeps_b = coming_ks.begin == ks.begin && coming.columns.begin == columns.begin;
    Region next_b = keeps_b ? Region{} : problem.RegionOfB(coming_ks, coming.columns);
    const int64_t b_share = CeilDiv(next_b.rows, CeilDiv(rows.size(), kTileRows));

    for (int64_t index = 0; index * kStripRows < rows.size(); ++index) {
      const Range strip_rows = Slice(rows, kStripRows, index);
      const Rows<Real> a = problem.LoadA(strip_rows, ks, strip);
      Region next_a =
          strip_rows.end < rows.end
              ? problem.RegionOfA(Slice(rows, kStripRows, index + 1), ks, columns.begin == 0)
              : problem.RegionOfA(Slice(coming.rows, kStripRows, 0), coming_ks,
                                  coming.columns.begin == 0);
      const int64_t tiles = CeilDiv(strip_rows.size(), kTileRows);
      const int64_t a_share = CeilDiv(next_a.rows, tiles);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const Range tile_rows = Slice(strip_rows, kTileRows, tile);
        Prefetcher queue;
        if (ks.size() >= kShallowDepth) {
          if (last && is_whole) problem.PrefetchC(tile_rows, columns, queue);
          queue.Add(next_a.Take(a_share));
          queue.Add(next_b.Take(b_share));
        }
        const Sums<Real> to = destination_of(tile_rows.begin);
        Prefetcher* const prefetcher = queue.Start(width / kColumns * ks.size());
        for (int64_t column = 0; column < columns.size(); column += kColumns) {
          const int vectors =
              CeilDiv(Min<int64_t>(kColumns, columns.size() - column), kLanes<Real>);
          MultiplyTile(Tile<Real>{static_cast<int>(tile_rows.size()),
                                  vectors,
                                  ks.size(),
                                  a.data + tile * a.tile_stride,
                                  a.row_stride,
                                  a.depth_stride,
                                  panels + column * ks.size(),
                                  kColumns,
                                  step > 0 ? sums + column : nullptr,
                                  width,
                                  to.data + column,
                                  to.stride,
                                  {prefetcher}});
        }
        if (last) finish(tile_rows, columns, to.data, to.stride);
        if (steps > 1) sums += tile_rows.size() * width;
      }
    }
  }
}

// Adds the splits' partial products in their order, and finishes the sums.
template <class Real, class ProblemOf>
void SumSplits(const Threads& threads, const ProductShape& shape, const ProblemOf& problem_of) {
  constexpr int64_t kSpan = 256, kRowsPerItem = 8;
  const int64_t size = shape.m * shape.n, items = CeilDiv(shape.m, kRowsPerItem);
  const double cost = double(shape.groups) * size / kLanes<Real> * (2 * shape.splits + 20);
  ParallelFor(threads, shape.groups * items, cost, [&](int64_t item) {
    const auto problem = problem_of(item / items);
    const Real* partials = shape.scratch[item / items].as<Real>();
    const Range rows = Slice(shape.m, kRowsPerItem, item % items);
    alignas(kCacheLine) Real sums[kSpan];
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t first = 0; first < shape.n; first += kSpan) {
        const Range columns{first, Min(shape.n, first + kSpan)};
        ForVectors<Real>(columns, [&](int64_t column, auto count) {
          Store(sums + (column - first),
                SumOfParts(partials + row * shape.n + column, shape.splits, size, count));
        });
        problem.Finish({row, row + 1}, columns, sums, kSpan);
      }
    }
  });
}

// Runs the whole product. problem_of(group) gives a group's loaders and epilogue.
template <class Real, class ProblemOf>
void Multiply(const Threads& threads, const ProductShape& shape, const ProblemOf& problem_of) {
  const double cost =
      double(shape.groups) * (shape.m + 8) * CeilDiv(shape.n, kLanes<Real>) * (shape.k + 8);
  const Blocking blocking = ChooseBlocking(shape, sizeof(Real), threads.For(cost));
  const int64_t across = CeilDiv(shape.n, blocking.columns), down = CeilDiv(shape.m, blocking.rows);
  const int64_t items = shape.groups * shape.splits * across * down;
  // Neighbouring items lie one below the other, and so share B.
  const auto block_of = [&](int64_t item) {
    const int64_t split = item / down / across % shape.splits;
    return Block{
        item / down / across / shape.splits, split, Slice(shape.m, blocking.rows, item % down),
        Slice(shape.n, blocking.columns, item / down % across), Part(shape.k, shape.splits, split)};
  };
  ParallelForRuns(threads, items, cost, [&](int64_t item, bool follows) {
    const Block block = block_of(item), next = block_of(item + 1);
    const auto problem = problem_of(block.group);
    Real* const partial =
        (shape.scratch[block.group] + block.split * shape.m * shape.n).template as<Real>();
    MultiplyBlock<Real>(problem, blocking, block, follows && item % down > 0,
                        next.group == block.group ? next : Block{}, shape.splits == 1,
                        [&](Range rows, Range columns, Real* sums, int64_t stride) {
                          if (shape.splits == 1) return problem.Finish(rows, columns, sums, stride);
                          for (int64_t row = rows.begin; row < rows.end; ++row, sums += stride) {
                            ForVectors<Real>(columns, [&](int64_t column, auto count) {
                              Store(partial + row * shape.n + column,
                                    Load(sums + (column - columns.begin)), count);
                            });
                          }
                        });
  });
  if (shape.splits > 1) SumSplits<Real>(threads, shape, problem_of);
}

}  // namespace jaxdense::JAXDENSE_TARGET
