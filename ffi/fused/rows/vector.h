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

}  // namespace jaxdense::cuda
