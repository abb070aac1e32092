// What a thread of a row-wise kernel handles at once: 16 bytes of a row.
#pragma once

#include "fused/packed.h"

namespace jaxdense::cuda {

inline constexpr RowsSpec kRows = kSpec.rows;
inline constexpr LayerSpec kLayer = kSpec.layer;
inline constexpr int kColumns = kLayer.columns, kWidth = kRows.width, kSlots = kRows.slots;

JAXDENSE_FORMULA uint32_t DescendingBlock() {
  uint32_t block = kSpec.blocks - 1 - Block();
  Pin(block);  // NVRTC 13.0 widens this difference wrongly in some addresses, unless it is hidden
  return block;
}

using Vector = Floats<kWidth>;

#define JAXDENSE_FOR_VECTOR(i) JAXDENSE_FOR(i, kWidth)

// A member's vector in a row. Only one with kMayOverhang can have elements outside it.
template <bool kMayOverhang>
struct Stretch {
  static constexpr bool kIsWhole = !kMayOverhang;
  int slot, column;

  JAXDENSE_FORMULA bool operator()(int i) const {
    return kIsWhole || static_cast<uint32_t>(column + i) < kColumns;
  }
  JAXDENSE_FORMULA bool IsColumn(int i, uint32_t wanted) const {
    return wanted - column == uint32_t(i);
  }
  JAXDENSE_FORMULA bool HasColumn(uint32_t wanted) const { return wanted - column < kWidth; }
  JAXDENSE_FORMULA bool IsInside() const { return (*this)(0) && (*this)(kWidth - 1); }
};

}  // namespace jaxdense::cuda
