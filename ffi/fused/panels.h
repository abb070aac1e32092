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

// A factor may be two matrices of one shape: each gives half of a tile's panels, or the second
// follows the first along the depth.
enum class Twin { kNone, kBeside, kBehind };

struct Chunk {
  int number;       // among the thread's
  int place;        // in the piece
  int down, along;  // the rows and the bytes from the thread's first
  bool is_needed;   // by a result that is kept
  bool is_beside;   // it is the twin's
};

// A factor of kExtent by kDepth elements, of which a tile takes pieces of kTile by kStage. Its rows
// run along the depth if kDepthInner, and hold kPitch elements. The block may ask for pieces up to
// kDepthAsked, in kRounds for each matrix.
template <int kElementBytes, int kExtent, int kDepth, bool kDepthInner, int kPitch, int kTile,
          int kStage, int kDepthAsked, int kRounds, Twin kTwin>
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

  JAXDENSE_FORMULA Factor(const Buffers& buffers, Slot matrix, Slot twin, int first, int depth) {
    if (kExtent <= kTileOfEach) first = 0;
    first_row_ = kDepthInner ? first : depth, first_column_ = kDepthInner ? depth : first;
    row_ = first_row_ + OwnRow();
    byte_ =
        first_column_ * kElementBytes + OwnPanel() * kPanelRowBytes + Thread() % 8 * kChunkBytes;
    const auto source_of = [&](Slot slot) {
      return Source{buffers.MapOf(slot), buffers.GroupIn(slot),
                    buffers.As<char>(slot) + int64_t{row_} * kRowBytes + byte_};
    };
    own_ = source_of(matrix), twin_ = source_of(kTwin == Twin::kNone ? matrix : twin);
  }

  // Has the copy engine bring a panel of one round's piece, with zeros for all outside the matrix.
  JAXDENSE_FORMULA void Order(char* piece, int panel, int round, uint64_t* barrier) const {
    const bool is_twin = IsBeside(panel) || IsBehind(round);
    const int deeper = RoundInOwn(round) * kStage;
    const int column = first_column_ + PanelInOwn(panel) * (kPanelRowBytes / kElementBytes);
    CopyBox(piece + panel * kPanelBytes, kPanelBytes, is_twin ? twin_.map : own_.map,
            column + (kDepthInner ? deeper : 0), first_row_ + (kDepthInner ? 0 : deeper),
            is_twin ? twin_.group : own_.group, barrier);
  }

  // Starts copying the piece of one round. Past the end of the depth come zeros. What lies past the
  // other end is not written at all: it only reaches results that are thrown away.
  JAXDENSE_FORMULA void Copy(char* piece, int round) const {
    const int deeper = RoundInOwn(round) * kStage * (kDepthInner ? kElementBytes : 1);
    ForChunks([&](const Chunk& chunk) {
      if (!chunk.is_needed) return;
      const char* const source = (chunk.is_beside || IsBehind(round) ? twin_.chunk : own_.chunk) +
                                 int64_t{deeper} * (kDepthInner ? 1 : kRowBytes);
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
      const int along = PanelInOwn(panel) * kPanelRowBytes;
      const bool is_needed = kExtent % kTileOfEach == 0 ||
                             (kDepthInner ? row_ + down < kExtent : byte_ + along < kRowBytes);
      if (OwnPanel() + panel < kPanels && OwnRow() + down < kRows)
        visit(Chunk{i, own + panel * kPanelBytes + down * kPanelRowBytes, down, along, is_needed,
                    IsBeside(panel)});
    }
  }

 private:
  static constexpr int kRowBytes = kPitch * kElementBytes;
  static constexpr int kTileOfEach = kTwin == Twin::kBeside ? kTile / 2 : kTile;
  static_assert(kTwin != Twin::kBeside || (!kDepthInner && kPanelsAtOnce == 1 && kPanels % 2 == 0));

  struct Source {
    const TensorMap* map;
    int group;
    const char* chunk;  // the thread's first, which lies at `row_` and `byte_`
  };

  static JAXDENSE_FORMULA bool IsBeside(int panel) {
    return kTwin == Twin::kBeside && panel >= kPanels / 2;
  }
  static JAXDENSE_FORMULA bool IsBehind(int round) {
    return kTwin == Twin::kBehind && round >= kRounds;
  }
  static JAXDENSE_FORMULA int PanelInOwn(int panel) {
    return panel - IsBeside(panel) * (kPanels / 2);
  }
  static JAXDENSE_FORMULA int RoundInOwn(int round) { return round - IsBehind(round) * kRounds; }

  static JAXDENSE_FORMULA int OwnRow() { return Thread() / 8 % kRowsAtOnce; }
  static JAXDENSE_FORMULA int OwnPanel() { return Thread() / 8 / kRowsAtOnce; }

  Source own_, twin_;
  int first_row_, first_column_;  // of the block's first piece
  int row_, byte_;
};

}  // namespace jaxdense::cuda
