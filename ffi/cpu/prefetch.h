// Brings memory into the second-level cache while tiles compute.
//
// A core drops prefetches that come in a burst. So the blocks that will be needed are queued here,
// and tiles walk through them at an even pace between their multiply-adds.
#pragma once

#include "cpu/simd.h"

namespace jaxdense::JAXDENSE_TARGET {

// Some rows and columns of a matrix in memory.
struct Region {
  const char* first;
  int64_t stride, rows, row_bytes;

  Region() = default;
  JAXDENSE_INLINE Region(View matrix, int64_t stride, Range rows, Range columns)
      : first((matrix + (rows.begin * stride + columns.begin)).as<char>()),
        stride(stride * ByteWidth(matrix.dtype)),
        rows(columns.size() > 0 ? rows.size() : 0),
        row_bytes(columns.size() * ByteWidth(matrix.dtype)) {}

  // Removes the first rows, and returns them.
  JAXDENSE_INLINE Region Take(int64_t count) {
    Region taken = *this;
    taken.rows = Min(rows, count);
    first += taken.rows * stride;
    rows -= taken.rows;
    return taken;
  }
};

class Prefetcher {
 public:
  struct Lines {
    const char *next, *end;  // null after the last row
  };

  JAXDENSE_INLINE void Add(const Region& region) {
    if (region.rows == 0) return;
    lines_ += region.rows * CeilDiv(region.row_bytes, kCacheLine);
    regions_[count_++] = region;
  }

  // Spreads the lines over that many steps of the tiles' depth. Returns null if there are none.
  JAXDENSE_INLINE Prefetcher* Start(int64_t steps) {
    if (count_ == 0) return nullptr;
    bytes_per_step = Min<int64_t>(kCacheLine, CeilDiv(lines_ * kCacheLine, steps + 1));
    row = NextRow();
    return this;
  }

  JAXDENSE_INLINE Lines NextRow() {
    if (taken_ == regions_[index_].rows) taken_ = 0, ++index_;
    if (index_ == count_) return {};
    const Region& region = regions_[index_];
    const char* const first = region.first + taken_++ * region.stride;
    return {first, first + region.row_bytes};
  }

  int64_t bytes_per_step;
  Lines row;  // what is left of the current row

 private:
  Region regions_[11];  // enough for an LSTM's step
  int count_ = 0, index_ = 0;
  int64_t lines_ = 0, taken_ = 0;
};

}  // namespace jaxdense::JAXDENSE_TARGET
