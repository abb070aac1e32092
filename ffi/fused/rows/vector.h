// What a thread of a row-wise kernel handles at once: 16 bytes of a row.
#pragma once

#include "fused/packed.h"

namespace jaxdense::cuda {

inline constexpr RowsSpec kRows = kSpec.rows;
inline constexpr LayerSpec kLayer = kSpec.layer;
inline constexpr int kColumns = kLayer.columns, kWidth = kRows.width, kSlots = kRows.slots;
inline constexpr int kInLine = 8, kLine = kInLine * kWidth;  // a line of the cache
inline constexpr int64_t kElements = int64_t{kLayer.rows} * kColumns;
// Rows that are this far apart start equally far into a vector.
inline constexpr int kPeriod = kWidth / Min(kWidth, kColumns & -kColumns);
inline constexpr bool kIsAligned = kPeriod == 1;
// Any others take columns; see column_blocks.h.
inline constexpr int kRowBlocks = kSpec.blocks - kRows.column_blocks;

JAXDENSE_FORMULA uint32_t DescendingBlock() {
  uint32_t block = kRowBlocks - 1 - Block();
  Pin(block);  // NVRTC 13.0 widens this difference wrongly in some addresses, unless it is hidden
  return block;
}

using Vector = Floats<kWidth>;

// A vector of that input, as memory holds it.
template <int kInput>
using Stored = Packed<kRows.inputs[kInput].dtype, kWidth>;

#define JAXDENSE_FOR_VECTOR(i) JAXDENSE_FOR(i, kWidth)

inline constexpr uint32_t kWholeVector = (1 << kWidth) - 1;

// A member's vector in a row. Only one with kMayOverhang can have elements outside it.
template <bool kMayOverhang>
struct Stretch {
  static constexpr bool kIsWhole = !kMayOverhang;
  int slot, column;
  uint32_t inside = kWholeVector;  // a bit for each element that lies in the row
  bool is_put_off = false;         // see dealing.h

  JAXDENSE_FORMULA bool operator()(int i) const { return kIsWhole || (inside & 1 << i); }
  JAXDENSE_FORMULA bool IsColumn(int i, uint32_t wanted) const {
    return wanted - column == uint32_t(i);
  }
  JAXDENSE_FORMULA bool HasColumn(uint32_t wanted) const { return wanted - column < kWidth; }
  JAXDENSE_FORMULA bool IsInside() const { return kIsWhole || inside == kWholeVector; }
};

// An element's number in a matrix. From 32 bits, its address takes a single instruction.
JAXDENSE_FORMULA auto FirstPosition() {
  if constexpr (kElements >> 32 == 0) {
    return uint32_t{};
  } else {
    return uint64_t{};
  }
}
using Position = decltype(FirstPosition());

}  // namespace jaxdense::cuda
