// The factors of a product in the form that tiles read, and the product of such factors.
#pragma once

#include "cpu/pack.h"

namespace jaxdense::JAXDENSE_TARGET {

// Rows of A as tiles read them.
template <class Real>
struct Rows {
  const Real* data;
  int64_t row_stride, depth_stride, tile_stride;
};

template <class Real>
JAXDENSE_INLINE Rows<Real> RowsAt(const Real* data, int64_t stride) {
  return {data, stride, 1, kTileRows * stride};
}

template <class Real>
struct PanelsOfB {
  const Real* data;
  int64_t depth_stride,
      column_stride;  // the second leads from one panel's first column to the next
};

// The stride of a copied strip's rows. The extra line keeps them in different cache sets.
template <class Real>
JAXDENSE_INLINE int64_t StripStride(int64_t depth) {
  return RoundUp(depth, kCacheLine / sizeof(Real)) + kCacheLine / sizeof(Real);
}

// The loaders for factors that are matrices in memory.
template <class Real>
struct MatrixFactors {
  Matrix a, b;

  Rows<Real> LoadA(Range rows, Range depth, Real* buffer) const {
    // Beside narrow panels of B, a strip's half-used lines would be half of a tile's traffic.
    // Packing them repays itself over some panels.
    if (a.transposed && kTileVectors == 2 && b.stride > 4 * kTileColumns<Real>) {
      const int64_t tile_stride = kTileRows * StripStride<Real>(depth.size());
      PackTiles(a, depth, rows, buffer, tile_stride);
      return {buffer, 1, kTileRows, tile_stride};
    }
    if (a.transposed) {
      CopyBlock(a, depth, rows, buffer, kStripRows);
      return {buffer, 1, kStripRows, kTileRows};
    }
    if (a.IsPlain<Real>())
      return RowsAt(a.data.as<Real>() + rows.begin * a.stride + depth.begin, a.stride);
    CopyBlock(a, rows, depth, buffer, StripStride<Real>(depth.size()));
    return RowsAt(buffer, StripStride<Real>(depth.size()));
  }

  PanelsOfB<Real> LoadB(Range depth, Range columns, bool in_place, Real* buffer) const {
    // Tiles read whole vectors. A ragged edge may spill into the next row, but not past the last.
    const bool inside = columns.size() % kLanes<Real> == 0 ||
                        (b.stride >= kLanes<Real> && depth.end < stored_depth);
    if (in_place && inside && !b.transposed && b.IsPlain<Real>()) {
      return {b.data.as<Real>() + depth.begin * b.stride + columns.begin, b.stride, 1};
    }
    PackPanels(b, depth, columns, buffer);
    return {buffer, kTileColumns<Real>, depth.size()};
  }

  // Tiles read a plain A in runs that the hardware foresees, once it has come from memory.
  Region RegionOfA(Range rows, Range depth, bool is_new) const {
    return is_new || a.transposed ? a.RegionOf(rows, depth) : Region{};
  }
  Region RegionOfB(Range depth, Range columns) const { return b.RegionOf(depth, columns); }

  int64_t stored_depth;
};

// c = start + a b on this thread, for factors that are in the cache and ready for the tiles. Rows
// of `start` and `c` hold whole vectors.
template <class Real>
void MultiplyInCache(int64_t m, int64_t n, int64_t k, Rows<Real> a, PanelsOfB<Real> b,
                     const Real* start, int64_t start_stride, Real* c, int64_t c_stride,
                     TileExtras<Real> extras = {}) {
  Tile<Real> tile{1,
                  static_cast<int>(CeilDiv(n, kLanes<Real>)),
                  k,
                  a.data,
                  a.row_stride,
                  a.depth_stride,
                  b.data,
                  b.depth_stride,
                  start,
                  start_stride,
                  c,
                  c_stride,
                  extras};
  if (m == 1 && b.column_stride == 1 && n > 4 * kTileColumns<Real> && !extras.rectifies &&
      !extras.rectified) {
    return MultiplyRow(tile);
  }
  for (int64_t row = 0; row < m; row += kTileRows, tile.a += a.tile_stride) {
    tile.rows = Min<int64_t>(kTileRows, m - row);
    for (int64_t column = 0; column < n; column += kTileColumns<Real>) {
      tile.vectors = Min<int64_t>(kTileVectors, CeilDiv(n - column, kLanes<Real>));
      tile.b = b.data + column * b.column_stride;
      tile.c = c + row * c_stride + column;
      if (start) tile.start = start + row * start_stride + column;
      if (extras.rectified) tile.extras.rectified = extras.rectified + (tile.c - c);
      MultiplyTile(tile);
    }
  }
}

}  // namespace jaxdense::JAXDENSE_TARGET
