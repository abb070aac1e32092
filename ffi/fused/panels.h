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

struct Chunk {
  int number;       // among the thread's
  int place;        // in the piece
  int down, along;  // the rows and the bytes from the thread's first
  bool is_needed;   // by a result that is kept
};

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
  // Eight threads copy a panel's row. If a panel has too few rows for all, they take several.
  static constexpr int kPanelsAtOnce = kThreads / 8 % kRows == 0 ? kThreads / 8 / kRows : 1;
  static constexpr int kRowsAtOnce = kThreads / 8 / kPanelsAtOnce,
                       kRowSteps = CeilDiv(kRows, kRowsAtOnce);
  static constexpr int kChunksEach = CeilDiv(kPanels, kPanelsAtOnce) * kRowSteps;

  JAXDENSE_FORMULA Factor(const Buffers& buffers, Slot matrix, int first, int depth)
      : map_(buffers.MapOf(matrix)), group_(buffers.GroupIn(matrix)) {
    if (kExtent <= kTile) first = 0;
    first_row_ = kDepthInner ? first : depth, first_column_ = kDepthInner ? depth : first;
    row_ = first_row_ + OwnRow();
    byte_ =
        first_column_ * kElementBytes + OwnPanel() * kPanelRowBytes + Thread() % 8 * kChunkBytes;
    source_ = buffers.As<char>(matrix) + int64_t{row_} * kRowBytes + byte_;
  }

  // Has the copy engine bring a panel of one round's piece, with zeros for all outside the matrix.
  JAXDENSE_FORMULA void Order(char* piece, int panel, int round, uint64_t* barrier) const {
    const int deeper = round * kStage;
    const int column = first_column_ + panel * (kPanelRowBytes / kElementBytes);
    CopyBox(piece + panel * kPanelBytes, kPanelBytes, map_, column + (kDepthInner ? deeper : 0),
            first_row_ + (kDepthInner ? 0 : deeper), group_, barrier);
  }

  // Starts copying the piece of one round. Past the end of the depth come zeros. What lies past the
  // other end is not written at all: it only reaches results that are thrown away.
  JAXDENSE_FORMULA void Copy(char* piece, int round) const {
    const int deeper = round * kStage * (kDepthInner ? kElementBytes : 1);
    const char* const source = source_ + int64_t{deeper} * (kDepthInner ? 1 : kRowBytes);
    ForChunks([&](const Chunk& chunk) {
      if (!chunk.is_needed) return;
      const int place = chunk.place, down = chunk.down, along = chunk.along;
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

  // Calls visit(chunk) for each chunk of the piece that falls to this thread.
  template <class Visit>
  JAXDENSE_FORMULA void ForChunks(const Visit& visit) const {
    const int own = OwnPanel() * kPanelBytes + InPanel(OwnRow(), Thread() % 8);
    JAXDENSE_FOR(i, kChunksEach) {
      const int panel = i / kRowSteps * kPanelsAtOnce, down = i % kRowSteps * kRowsAtOnce;
      const int along = panel * kPanelRowBytes;
      const bool is_needed =
          kExtent % kTile == 0 || (kDepthInner ? row_ + down < kExtent : byte_ + along < kRowBytes);
      if (OwnPanel() + panel < kPanels && OwnRow() + down < kRows)
        visit(Chunk{i, own + panel * kPanelBytes + down * kPanelRowBytes, down, along, is_needed});
    }
  }

 private:
  static constexpr int kRowBytes = kPitch * kElementBytes;

  static JAXDENSE_FORMULA int OwnRow() { return Thread() / 8 % kRowsAtOnce; }
  static JAXDENSE_FORMULA int OwnPanel() { return Thread() / 8 / kRowsAtOnce; }

  const TensorMap* map_;
  int group_, first_row_, first_column_;  // of the block's first piece
  const char* source_;                    // the thread's first chunk, which lies at
  int row_, byte_;
};

}  // namespace jaxdense::cuda
