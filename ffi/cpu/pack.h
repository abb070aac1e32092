// Copies blocks of the factors into the layouts that a tile reads, converting types on the way.
#pragma once

#include "cpu/shuffle.h"
#include "cpu/tile.h"

namespace jaxdense::JAXDENSE_TARGET {

// A row-major matrix in memory, which a product may use transposed.
struct Matrix {
  View data;
  int64_t stride;
  bool transposed;
  // Float32 weights beside 16-bit activations are rounded to that type as they are read.
  DType round_to = DType::kAbsent;

  template <class Real, class Count>
  JAXDENSE_INLINE Vec<Real> Read(int64_t row, int64_t column, Count count) const {
    const Vec<Real> v = Load<Real>(data, row * stride + column, count);
    if constexpr (std::is_same_v<Real, float>) {
      if (Is16Bit(round_to)) return Widen<Real>(Narrow<Real>(v, round_to), round_to);
    }
    return v;
  }

  // What is stored for those rows and columns of the factor.
  JAXDENSE_INLINE Region RegionOf(Range rows, Range columns) const {
    return transposed ? Region(data, stride, columns, rows) : Region(data, stride, rows, columns);
  }

  template <class Real>
  JAXDENSE_INLINE bool IsPlain() const {
    return data.dtype == kTypeOf<Real> && !Is16Bit(round_to);
  }
};

// Calls body(read), where read(row, column, count) has no branch if the matrix needs no conversion.
template <class Real, class Body>
JAXDENSE_INLINE void WithReader(const Matrix matrix, const Body& body) {
  if (matrix.IsPlain<Real>()) {
    body([=](int64_t row, int64_t column, auto count) JAXDENSE_INLINE_LAMBDA {
      return Load(matrix.data.as<Real>() + row * matrix.stride + column, count);
    });
  } else {
    body([=](int64_t row, int64_t column, auto count)
             JAXDENSE_INLINE_LAMBDA { return matrix.Read<Real>(row, column, count); });
  }
}

// Copies stored rows and columns as they lie, padding each row with zeros to whole vectors.
template <class Real>
void CopyBlock(const Matrix matrix, Range rows, Range columns, Real* to, int64_t to_stride) {
  WithReader<Real>(matrix, [&](const auto read) JAXDENSE_INLINE_LAMBDA {
    for (int64_t row = rows.begin; row < rows.end; ++row, to += to_stride) {
      ForVectors<Real>(columns, [&](int64_t column, auto count) JAXDENSE_INLINE_LAMBDA {
        Store(to + (column - columns.begin), read(row, column, count));
      });
    }
  });
}

// A is loaded for this many rows at a time: whole tiles, and whole vectors if it is transposed.
inline constexpr int kStripRows = 48;

// Packs a transposed A as a row of tiles, each [depth, kTileRows] and contiguous. Stores of whole
// vectors run on into the next step of the depth, and past the last.
template <class Real>
void PackTiles(const Matrix a, Range depth, Range rows, Real* tiles, int64_t tile_stride) {
  constexpr int kWidth = kLanes<Real>, kRead = RoundUp(kTileRows, kWidth);
  WithReader<Real>(a, [&](const auto read) JAXDENSE_INLINE_LAMBDA {
    // Several steps at once, so that their misses overlap.
    for (int64_t first = depth.begin; first < depth.end; first += 8) {
      const int64_t end = Min(depth.end, first + 8);
      Real* tile = tiles + (first - depth.begin) * kTileRows;
      for (int64_t row = rows.begin; row < rows.end; row += kTileRows, tile += tile_stride) {
        Real* to = tile;
        for (int64_t k = first; k < end; ++k, to += kTileRows) {
          ForVectors<Real>({row, Min(rows.end, row + kRead)},
                           [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
                             Store(to + (i - row), read(k, i, count));
                           });
        }
      }
    }
  });
}

// Packed B is a row of panels, each [depth, kTileColumns] and contiguous.
template <class Real>
JAXDENSE_INLINE int64_t PanelOffset(int64_t depth, int64_t column) {
  const uint64_t within = static_cast<uint64_t>(column) % kTileColumns<Real>;
  return (column - within) * depth + within;
}

template <class Real>
void PackPanels(const Matrix b, Range depth, Range columns, Real* panels) {
  constexpr int kWidth = kLanes<Real>, kStride = kTileColumns<Real>;
  const auto target = [&](int64_t k, int64_t column) JAXDENSE_INLINE_LAMBDA {
    return panels + PanelOffset<Real>(depth.size(), column - columns.begin) +
           (k - depth.begin) * kStride;
  };
  WithReader<Real>(b, [&](const auto read) JAXDENSE_INLINE_LAMBDA {
    if (!b.transposed) {
      // Several rows at once: their misses overlap, and each panel is written in a run.
      for (int64_t first = depth.begin; first < depth.end; first += 8) {
        const int64_t end = Min(depth.end, first + 8);
        ForVectors<Real>(columns, [&](int64_t column, auto count) JAXDENSE_INLINE_LAMBDA {
          Real* to = target(first, column);
          for (int64_t k = first; k < end; ++k, to += kStride) Store(to, read(k, column, count));
        });
      }
      return;
    }
    for (int64_t column = columns.begin; column < columns.end; column += kWidth) {
      ForVectors<Real>(depth, [&](int64_t k, auto count) JAXDENSE_INLINE_LAMBDA {
        Vec<Real> square[kWidth];
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) {
          square[i] = column + i < columns.end ? read(column + i, k, count) : Vec<Real>{};
        }
        Transpose(square);
        Real* const to = target(k, column);
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) {
          if (i < LaneCount<Real>(count)) Store(to + i * kStride, square[i]);
        }
      });
    }
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
