// A multiresolution hash grid: each level interpolates between the table's entries for the corners
// of the cell that holds x.
#pragma once

#include "common/buffer.h"

namespace jaxdense {

class Call;

inline constexpr int kMaxLevels = 128, kMaxDimensions = 4;

struct GridLevel {
  float scale;
  uint32_t side;         // 0 if the level is hashed
  uint32_t first, size;  // of its entries
};

struct HashGrid {
  int64_t groups, rows;
  int dimensions, features, count;
  bool smoothstep;
  Buffer x;  // in the arithmetic type, like the table and the gradients of both
  GridLevel levels[kMaxLevels];

  JAXDENSE_INLINE int64_t columns() const { return int64_t{count} * features; }
  // Where a level starts among the table's numbers. Level `count` starts at the end.
  JAXDENSE_INLINE int64_t Start(int level) const {
    const GridLevel& own = levels[Min(level, count - 1)];
    return (int64_t{own.first} + (level < count ? 0 : own.size)) * features;
  }
};

struct HashGridArgs {
  HashGrid grid;
  Buffer table, y;

  static HashGridArgs Parse(Call& call);
};

// It gives `dx`, from the table, or else `dtable`.
struct HashGridBackwardArgs {
  HashGrid grid;
  Buffer dy, table, dx, dtable;
  // For a GPU's `dtable`: the largest finite |dy|, and two halves of 64-bit sums, each at least as
  // long as the largest level.
  Buffer largest, scratch;

  static HashGridBackwardArgs Parse(Call& call);
};

}  // namespace jaxdense
