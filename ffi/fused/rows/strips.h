// Rows that are cut into strips, each of which has blocks of its own. A team treats its strip as a
// row, so all of a block's teams have the same columns, and load and add them up together.
//
// The strips' blocks either form a cluster, or lie anywhere on the GPU and trade sums by mail,
// through global memory. Mail is slower. But any number of blocks can then share a row, and every
// multiprocessor has work. They must all run at once, or they would wait for each other for ever.
#pragma once

#include "fused/rows/reduce.h"
#include "fused/rows/vector.h"

namespace jaxdense::cuda {

// Of whole lines, so that all of a row's strips start equally far into one. Without strips, a row
// is its own.
inline constexpr int kStrips = kRows.strips, kLines = CeilDiv(kColumns, kLine);
inline constexpr int kNarrowest =
    kLines / kStrips * kLine - (kLines % kStrips ? 0 : kLines * kLine - kColumns);
inline constexpr bool kHasMail = bool(kRows.mail);

class Strip {
 public:
  static JAXDENSE_FORMULA int Begin() { return Edge(Own()); }
  static JAXDENSE_FORMULA int Columns() { return Min(Edge(Own() + 1), kColumns) - Begin(); }
  static JAXDENSE_FORMULA bool Has(int column) { return column < kNarrowest || column < Columns(); }

  // A bit for each element that lies in the strip, of the vector that starts at `column`.
  static JAXDENSE_FORMULA uint32_t InsideFrom(int column) {
    const int before = Max(-column, 0), behind = Min(Max(column + kWidth - Columns(), 0), kWidth);
    return (kWholeVector << before) & (kWholeVector >> behind);
  }

  // One thread of each team posts its sums. Each of a row's rounds has its own box in the mail,
  // which starts with all bits set.
  template <int kCount>
  static JAXDENSE_FORMULA void Post(const Buffers& buffers, uint32_t row, int round,
                                    const float (&sums)[kCount]) {
    AlignedWords<kCount> own;
    // A NaN may have any bits but those.
    JAXDENSE_FOR(i, kCount) own.words[i] = Min(BitCast<uint32_t>(sums[i]), kEmpty - 1);
    StoreForOtherBlocks(Box<kCount>(buffers, row, round) + Own(), own);
  }

  // A lane's share of a box.
  template <int kCount>
  struct Letters {
    AlignedWords<kCount> of_strips[CeilDiv(kStrips, kWarp)];
  };

  // Starts loading whatever has arrived.
  template <int kCount>
  static JAXDENSE_FORMULA Letters<kCount> Look(const Buffers& buffers, uint32_t row, int round) {
    const AlignedWords<kCount>* const box = Box<kCount>(buffers, row, round);
    Letters<kCount> letters;
    JAXDENSE_FOR(turn, CeilDiv(kStrips, kWarp)) {
      letters.of_strips[turn] =
          LoadFromOtherBlock(box + Min<int>(turn * kWarp + Lane(), kStrips - 1));
    }
    return letters;
  }

  // A warp looks again until it has all strips' sums, and adds them up in a fixed order.
  template <int kCount>
  static JAXDENSE_FORMULA void Collect(const Buffers& buffers, uint32_t row, int round,
                                       Letters<kCount> letters, float (&sums)[kCount]) {
    constexpr int kTurns = CeilDiv(kStrips, kWarp);
    auto& theirs = letters.of_strips;
    for (bool is_first = true;; is_first = false) {
      bool lacks = false;
      JAXDENSE_FOR(turn, kTurns)
        JAXDENSE_FOR(i, kCount) lacks |= theirs[turn].words[i] == kEmpty;
      if (!lacks) break;
      LetOthersRun(is_first);
      letters = Look<kCount>(buffers, row, round);
    }
    __syncwarp();
    JAXDENSE_FOR(i, kCount) {
      sums[i] = 0;
      JAXDENSE_FOR(turn, kTurns) {
        if (turn * kWarp + Lane() < kStrips) sums[i] += BitCast<float>(theirs[turn].words[i]);
      }
    }
    AllAcrossLanes<kWarp>(sums, Add{});
  }

 private:
  static constexpr int kRounds = 2;
  static constexpr uint32_t kEmpty = ~0u;

  static JAXDENSE_FORMULA int Own() { return Block() % kStrips; }

  template <int kCount>
  static JAXDENSE_FORMULA AlignedWords<kCount>* Box(const Buffers& buffers, uint32_t row,
                                                    int round) {
    return reinterpret_cast<AlignedWords<kCount>*>(buffers.As<AlignedWords<4>>(kRows.mail) +
                                                   (int64_t{row} * kRounds + round) * kStrips);
  }

  // The last strips have one more line, if any do. The very last may end within it.
  static JAXDENSE_FORMULA int Edge(int strip) {
    return (strip * (kLines / kStrips) + Max(strip - (kStrips - kLines % kStrips), 0)) * kLine;
  }
};

}  // namespace jaxdense::cuda
