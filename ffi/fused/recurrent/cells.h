// Which cells a thread looks after, for the whole sequence.
//
// Rows are independent, so each cluster takes its own few, and no cluster waits for another. A
// block has a share of the hidden units with all their gates. A thread's `Site` is one word of a
// row: one unit of float32, or two of 16 bits.
#pragma once

#include "fused/packed.h"
#include "math/cells.h"

namespace jaxdense::cuda {

inline constexpr RecurrentSpec kNet = kSpec.recurrent;
inline constexpr int kHidden = kNet.hidden, kUnits = kNet.units, kOwnRows = 8 * kNet.row_tiles;
inline constexpr int kGates = GatesOf(kNet.cell), kKept = KeptOf(kNet.cell);
inline constexpr int kPerWord = Is16Bit(kType) ? 2 : 1, kWordsInRow = kUnits / kPerWord;
inline constexpr int kSitesEach = CeilDiv(kOwnRows * kWordsInRow, kThreads);

using Units = Floats<kPerWord>;
using Word = Packed<kType, kPerWord>;

JAXDENSE_FORMULA uint32_t Rank() { return Block() % kNet.cluster; }
JAXDENSE_FORMULA int FirstRow() { return Block() / kNet.cluster * kOwnRows; }
JAXDENSE_FORMULA int TimeOf(int step) { return kNet.reverse ? kNet.steps - 1 - step : step; }

// As a factor of the tensor cores.
JAXDENSE_FORMULA uint32_t Rounded(const Units& values) {
  const uint32_t word = Word::Of(values).words[0];
  return Is16Bit(kType) ? word : RoundToTf32(word);
}

class Site {
 public:
  // Four lanes have neighbouring words, and the next four the same in the next row. That suits
  // both the banks of shared memory and messages of 16 bytes.
  JAXDENSE_FORMULA Site(const Buffers& buffers, int index)
      : row(index / (2 * kWordsInRow) * 2 + index / 4 % 2),
        unit((index / 8 % (kWordsInRow / 4) * 4 + index % 4) * kPerWord),
        buffers_(buffers) {}

  // Of a thread's sites. It is the same for a whole warp.
  static JAXDENSE_FORMULA bool Exists(int own) {
    return own * kThreads + Thread() < kOwnRows * kWordsInRow;
  }

  // Whether the word's unit i exists.
  JAXDENSE_FORMULA bool operator()(int i) const {
    return HasRow() && (kNet.cluster * kUnits == kHidden || Column() + i < kHidden);
  }

  JAXDENSE_FORMULA int Length() const {
    return kNet.lengths && HasRow() ? buffers_.As<int32_t>(kNet.lengths)[FirstRow() + row]
                                    : kNet.steps;
  }

  JAXDENSE_FORMULA uint8_t ResetAt(int time) const {
    return kNet.resets && HasRow() ? buffers_.As<uint8_t>(kNet.resets)[Moment(time)] : 0;
  }

  // Arrays are seen as [lines, hidden]. These are the site's lines in [rows, hidden], and in
  // [rows, steps, planes, hidden].
  JAXDENSE_FORMULA int64_t Line() const { return FirstRow() + row; }
  JAXDENSE_FORMULA int64_t Moment(int time, int planes = 1, int plane = 0) const {
    return (Line() * kNet.steps + time) * planes + plane;
  }

  // Units that do not exist are zero.
  template <DType kStored = kType>
  JAXDENSE_FORMULA Packed<kStored, kPerWord> Load(Slot array, int64_t line) const {
    using Stored = Packed<kStored, kPerWord>;
    if (kHidden % kPerWord) return Stored::LoadSome(In(array, line), *this);
    return (*this)(0) ? Stored::Load(In(array, line)) : Stored{};
  }

  template <DType kStored = kType>
  JAXDENSE_FORMULA void Store(Slot array, int64_t line, const Units& values) const {
    if (!array) return;
    const auto packed = Packed<kStored, kPerWord>::Of(values);
    if (kHidden % kPerWord) return packed.StoreSome(In(array, line), *this);
    if ((*this)(0)) packed.Store(In(array, line));
  }

  // A step is shorter than a read from memory, so some lanes ask the cache for a later one.
  JAXDENSE_FORMULA void Prefetch(Slot array, int step, int planes) const {
    if (step < 0 || step >= kNet.steps || !(*this)(0) || Lane() % 4) return;
    JAXDENSE_FOR(plane, planes) PrefetchLine(In(array, Moment(TimeOf(step), planes, plane)));
  }

  const int row, unit;  // among the block's

 private:
  JAXDENSE_FORMULA int Column() const { return Rank() * kUnits + unit; }
  JAXDENSE_FORMULA bool HasRow() const { return kNet.rows % kOwnRows == 0 || Line() < kNet.rows; }
  JAXDENSE_FORMULA void* In(Slot array, int64_t line) const {
    return (buffers_[array] + line * kHidden + Column()).data;
  }

  const Buffers& buffers_;
};

// Calls visit(own, site) for each of this thread's.
template <class Visit>
JAXDENSE_FORMULA void ForSites(const Buffers& buffers, const Visit& visit) {
  JAXDENSE_FOR(own, kSitesEach) {
    if (Site::Exists(own)) visit(own, Site(buffers, own * kThreads + Thread()));
  }
}

}  // namespace jaxdense::cuda
