// The sixteen rows of the batch that a warp takes through the network.
#pragma once

#include "fused/narrow/square.h"

namespace jaxdense::cuda {

inline constexpr ChainSpec kChain = kSpec.chain;
inline constexpr NarrowSpec kNarrow = kSpec.narrow;
inline constexpr int kInputs = kChain.layers[0].depth;
inline constexpr int kOutputs = kChain.layers[kChain.layer_count - 1].columns;
inline constexpr bool kGoesBack = !kChain.y;
inline constexpr int kWarps = kThreads / kWarp;

JAXDENSE_FORMULA uint32_t Warp() { return Thread() / kWarp; }

// Where a warp's own part of shared memory starts.
JAXDENSE_FORMULA int StripAt(int warp = Warp()) {
  return kNarrow.strips_at + warp * kNarrow.strip_bytes;
}

// Where a kept gradient starts in shared memory. They follow each other, in whole quads.
constexpr int KeptAt(Slot gradient) {
  int at = 0;
  for (int i = 0; i < kChain.layer_count; ++i) {
    const LayerSpec& layer = kChain.layers[i];
    const Slot slots[] = {layer.dw, layer.dbias, layer.dnorm_w, layer.dnorm_b};
    for (int k = 0; k < 4; ++k) {
      if (slots[k] && slots[k].index < gradient.index)
        at += 4 * RoundUp(layer.columns * (k == 0 ? layer.depth : 1), 4);
    }
  }
  return at;
}

// The block's part of the gradient with this slot's index and `size` elements.
template <int kIndex>
JAXDENSE_FORMULA float* PartOf(const Buffers& buffers, int size) {
  constexpr Slot kSlot = {kIndex, DType::kF32};
  constexpr int kAt = KeptAt(kSlot);
  return kNarrow.keeps_gradients ? Shared(kAt) : buffers.As<float>(kSlot) + Block() * size;
}

// A row past the batch's end repeats the last one. Its outputs' gradient is zero.
struct Rows {
  int strip;  // its number in the batch

  JAXDENSE_FORMULA bool IsLive(int h) const { return RowOf(strip, h) < kNarrow.rows; }
  JAXDENSE_FORMULA int Index(int h) const { return Min(RowOf(strip, h), kNarrow.rows - 1); }

  template <int kColumns>
  JAXDENSE_FORMULA Square LoadSquare(View matrix, int n) const {
    Square square;
    JAXDENSE_FOR(h, 2) {
      square[h] = LoadQuad<kColumns, kColumns % kSide == 0>(matrix + int64_t{Index(h)} * kColumns,
                                                            ColumnOf(n));
    }
    return square;
  }

  template <int kColumns>
  JAXDENSE_FORMULA Strip<kColumns> Load(View matrix) const {
    Strip<kColumns> values;
    JAXDENSE_FOR(n, values.kSquares) values[n] = LoadSquare<kColumns>(matrix, n);
    return values;
  }

  // Sets them on their way to the second-level cache.
  template <int kColumns>
  JAXDENSE_FORMULA void Prefetch(const Buffers& buffers, Slot matrix) const {
    const int per_line = 128 / ByteWidth(matrix.dtype);
    JAXDENSE_FOR(round, CeilDiv(kSide * kColumns, kWarp * per_line)) {
      const int own = (round * kWarp + Lane()) * per_line;
      const int64_t element = int64_t{strip} * kSide * kColumns + own;
      if (own < kSide * kColumns && element < int64_t{kNarrow.rows} * kColumns)
        PrefetchLine((buffers[matrix] + element).data);
    }
  }

  template <int kColumns>
  JAXDENSE_FORMULA void Store(View matrix, const Strip<kColumns>& values) const {
    JAXDENSE_FOR(h, 2) {
      if (!IsLive(h)) continue;
      JAXDENSE_FOR(n, values.kSquares) {
        StoreQuad<kColumns, kColumns % kSide == 0>(matrix + int64_t{Index(h)} * kColumns,
                                                   ColumnOf(n), values[n][h]);
      }
    }
  }
};

}  // namespace jaxdense::cuda
