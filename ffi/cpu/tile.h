// The innermost product: a tile of C that stays in registers while it takes its whole sum.
#pragma once

#include "cpu/prefetch.h"

namespace jaxdense::JAXDENSE_TARGET {

// 6 x 2 accumulators, 2 vectors of B and 1 broadcast of A fill 15 of 16 registers; 6 x 4 fill 29
// of 32. Six rows of A can also be read in place: they fit one set of an 8-way cache.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kRegisters / 8;
template <class Real>
inline constexpr int kTileColumns = kTileVectors * kLanes<Real>;

template <class Real>
struct Sums {
  Real* data;
  int64_t stride;
};

// What a tile does besides its sums. A ReLU costs nothing while they are still in registers.
template <class Real>
struct TileExtras {
  Prefetcher* prefetcher = nullptr;
  bool rectifies = false;
  const Real* rectified = nullptr;  // laid out as c: makes c the gradient before that ReLU
};

// c = start + a b, on `rows` rows and `vectors` whole vectors of columns. Each element is summed
// in the order of k, so cutting the depth into blocks changes no bit.
template <class Real>
struct Tile {
  int rows, vectors;
  int64_t depth;
  const Real* a;  // a[row * a_row_stride + k * a_depth_stride]
  int64_t a_row_stride, a_depth_stride;
  const Real* b;  // b[k * b_stride + column]
  int64_t b_stride;
  const Real* start;  // zeros if null; a stride of 0 repeats one row
  int64_t start_stride;
  Real* c;
  int64_t c_stride;
  TileExtras<Real> extras = {};
};

void MultiplyTile(const Tile<float>& tile);
void MultiplyTile(const Tile<double>& tile);

// The same for a single row of any number of vectors. It reads B row after row, as it lies in
// memory, where a tile would walk down its columns.
void MultiplyRow(const Tile<float>& tile);
void MultiplyRow(const Tile<double>& tile);

}  // namespace jaxdense::JAXDENSE_TARGET
