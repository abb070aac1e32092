// How a product's factors lie in shared memory, and the copies that bring them there.
//
// A panel is some rows of a matrix, 128 bytes of each. Chunk c (16 bytes) of row r lies at position
// c ^ r % 8 of that row. With this swizzle the same chunk of eight rows covers all banks, and it is
// the layout that wgmma reads.
#pragma once

#include "fused/kernel.h"

namespace jaxdense::cuda {

inline constexpr int kPanelRowBytes = 128, kChunkBytes = 16;

JAXDENSE_FORMULA uint32_t InPanel(uint32_t row, uint32_t chunk) {
  return row * kPanelRowBytes + (chunk ^ row % 8) * kChunkBytes;
}

// A factor of kExtent by kDepth elements, of which a tile takes pieces of kTile by kStage. Its rows
// run along the depth if kDepthInner, and hold kPitch elements. The block may ask for pieces up to
// kDepthAsked.
template <int kElementBytes, int kExtent, int kDepth, bool kDepthInner, int kPitch, int kTile,
          int kStage, int kDepthAsked>
class Factor {
 public:
  static constexpr int kRows = kDepthInner ? kTile : kStage;
  static constexpr int kPanels = (kDepthInner ? kStage : kTile) * kElementBytes / kPanelRowBytes;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes, kBytes = kPanels * kPanelBytes;

  JAXDENSE_FORMULA Factor(View matrix, int first, int depth) {
    if (kExtent <= kTile) first = 0;
    row_ = (kDepthInner ? first : depth) + OwnRow();
    byte_ = (kDepthInner ? depth : first) * kElementBytes + OwnPanel() * kPanelRowBytes +
            Thread() % 8 * kChunkBytes;
    source_ = matrix.as<char>() + int64_t{row_} * kRowBytes + byte_;
  }

  // Starts copying the piece of one round. Past the end of the depth come zeros. What lies past the
  // other end is not written at all: it only reaches results that are thrown away.
  JAXDENSE_FORMULA void Copy(char* piece, int round) const {
    const int deeper = round * kStage * (kDepthInner ? kElementBytes : 1);
    const char* const source = source_ + int64_t{deeper} * (kDepthInner ? 1 : kRowBytes);
    ForChunks([&](int place, int down, int along) {
      const int byte = byte_ + along + (kDepthInner ? deeper : 0);
      const bool reads =
          kDepthAsked <= kDepth || (kDepthInner ? byte < kRowBytes : row_ + down + deeper < kDepth);
      const char* const from = source + int64_t{down} * kRowBytes + along;
      // The widest copy that every row's start allows.
      constexpr int kWidth = kRowBytes % 16 == 0 ? 16 : kRowBytes % 8 == 0 ? 8 : 4;
      JAXDENSE_FOR(i, kChunkBytes / kWidth) {
        CopyAsync<kWidth>(piece + place + i * kWidth, from + i * kWidth,
                          reads && (i == 0 || byte + i * kWidth < kRowBytes));
      }
    });
  }

  // Calls visit(place in the piece, rows, bytes) for each chunk that this thread copies, with its
  // distance from the thread's first.
  template <class Visit>
  JAXDENSE_FORMULA void ForChunks(const Visit& visit) const {
    const int own = OwnPanel() * kPanelBytes + InPanel(OwnRow(), Thread() % 8);
    JAXDENSE_FOR(p, CeilDiv(kPanels, kPanelsAtOnce)) {
      JAXDENSE_FOR(r, CeilDiv(kRows, kRowsAtOnce)) {
        const int panel = p * kPanelsAtOnce, down = r * kRowsAtOnce, along = panel * kPanelRowBytes;
        const bool is_in_piece = OwnPanel() + panel < kPanels && OwnRow() + down < kRows;
        const bool is_needed = kExtent % kTile == 0 ||
                               (kDepthInner ? row_ + down < kExtent : byte_ + along < kRowBytes);
        if (is_in_piece && is_needed)
          visit(own + panel * kPanelBytes + down * kPanelRowBytes, down, along);
      }
    }
  }

 private:
  static constexpr int kRowBytes = kPitch * kElementBytes;
  // Eight threads copy a panel's row. If a panel has too few rows for all, they take several.
  static constexpr int kPanelsAtOnce = kThreads / 8 % kRows == 0 ? kThreads / 8 / kRows : 1;
  static constexpr int kRowsAtOnce = kThreads / 8 / kPanelsAtOnce;

  static JAXDENSE_FORMULA int OwnRow() { return Thread() / 8 % kRowsAtOnce; }
  static JAXDENSE_FORMULA int OwnPanel() { return Thread() / 8 / kRowsAtOnce; }

  const char* source_;
  int row_, byte_;
};

}  // namespace jaxdense::cuda
