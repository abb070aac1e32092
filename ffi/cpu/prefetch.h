// Brings memory into the cache while tiles compute.
//
// A core drops prefetches that come in a burst. So a tile is handed a list of lines, and asks for
// one at a time between its multiply-adds.
#pragma once

#include "cpu/simd.h"

namespace jaxdense::JAXDENSE_TARGET {

// A tile's share of each of two blocks, and three arrays under a tile of C, four lines wide.
inline constexpr int kMaxShare = 28, kMaxHints = 2 * kMaxShare + 3 * 6 * 4;

// The end of a list that is being written.
using Hints = const void**;

// Deals out the lines of a block of a matrix to a number of tiles.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(View first, int64_t stride, int64_t rows, int64_t columns, int64_t tiles)
      : row_(first.as<char>()),
        stride_(stride * ByteWidth(first.dtype)),
        row_bytes_(columns * ByteWidth(first.dtype)),
        rows_left_(rows),
        lines_per_tile_(
            Min<int64_t>(kMaxShare, CeilDiv(rows * CeilDiv(row_bytes_, kCacheLine), tiles))) {}

  JAXDENSE_INLINE void Deal(Hints& hints) {
    for (int64_t line = 0; line < lines_per_tile_ && rows_left_ > 0; ++line) {
      *hints++ = row_ + offset_;
      offset_ += kCacheLine;
      if (offset_ >= row_bytes_) offset_ = 0, row_ += stride_, --rows_left_;
    }
  }

 private:
  const char* row_ = nullptr;
  int64_t stride_ = 0, row_bytes_ = 0, rows_left_ = 0, lines_per_tile_ = 0, offset_ = 0;
};

}  // namespace jaxdense::JAXDENSE_TARGET
