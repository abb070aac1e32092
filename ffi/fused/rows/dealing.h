// Which of a row's vectors a member of its team has; team.h has the terms.
//
// Vectors start at aligned addresses, even where rows do not. The first and the last then reach
// into the neighbouring rows. A copy is quickest if its two addresses lie equally far into a line
// of 128 bytes. So a row is dealt out from where a line starts, and the vectors before that come
// last; mostly one slot alone then needs masks. In a strip, columns count from its beginning.
#pragma once

#include "fused/rows/strips.h"

namespace jaxdense::cuda {

inline constexpr int kMembers = kRows.team * kRows.cluster;
inline constexpr int kDealt = kSlots * kMembers * kWidth;  // the elements that all slots hold
// In a sheet, a vector is a single element or a pair of 16-bit ones; see sheet.h.
inline constexpr bool kHasSheets = kWidth <= 2;
// The most vectors at a row's start that are dealt out last.
inline constexpr int kPutOff =
    !kHasSheets && kMembers >= kInLine && kColumns % kLine != 0 ? kInLine : !kIsAligned;
// The slots in which every member's vector lies inside the row.
inline constexpr int kWholeSlots =
    Max(kNarrowest / kWidth - (kHasSheets ? 0 : kPutOff), 0) / kMembers;

class Dealing {
 public:
  static JAXDENSE_FORMULA uint32_t Member() {
    return Block() % kRows.cluster * kRows.team + Thread() % kRows.team;
  }

  // The column of a row's first vector that is not put off.
  static JAXDENSE_FORMULA int StartOf(uint32_t row) {
    if (kHasSheets) return row * kColumns % kWidth;
    constexpr int kMost = Max(kPutOff, 1) * kWidth;
    return kPutOff ? kMost - row * (kColumns % kMost) % kMost : 0;
  }

  JAXDENSE_FORMULA uint32_t first_row() const { return first_; }

  // Where this member's vector in a slot starts, in any row of the run.
  JAXDENSE_FORMULA int ColumnOf(int slot) const {
    const int column = StartOf(first_) + int(slot * kMembers + Member()) * kWidth;
    return kPutOff && slot == kSlots - 1 && column > kDealt - kWidth ? column - kDealt : column;
  }

  // Calls visit(stretch) for each of this member's vectors, in any row of the run.
  template <class Visit>
  JAXDENSE_FORMULA void ForColumns(const Visit& visit) const {
    // Registers can only be indexed by constants.
    [[maybe_unused]] constexpr int kUnrolled =
        kRows.holds_columns || kHasSheets || kSlots <= 8 ? kSlots : 4;
#pragma unroll kUnrolled
    for (int slot = 0; slot < kWholeSlots; ++slot) visit(Stretch<false>{slot, ColumnOf(slot)});
    JAXDENSE_FOR(i, kEnds) {
      const int slot = kWholeSlots + i;
      const uint32_t inside = ends_[i] & kWholeVector;
      const bool is_put_off = ends_[i] & kIsPutOff;
      if (!inside) continue;
      if (kIsAligned || (kSparesMasks && !(ends_[i] & kWarpMasks))) {
        visit(Stretch<false>{slot, ColumnOf(slot), inside, is_put_off});
      } else {
        visit(Stretch<!kIsAligned>{slot, ColumnOf(slot), inside, is_put_off});
      }
    }
  }

 protected:
  JAXDENSE_FORMULA void DealFrom(uint32_t first_row) {
    first_ = first_row;
    JAXDENSE_FOR(i, kEnds) ends_[i] = EndAt(kWholeSlots + i);
  }

 private:
  static constexpr int kEnds = kSlots - kWholeSlots;
  // In a large team, most warps need no masks even at the row's ends.
  static constexpr bool kSparesMasks = !kIsAligned && kMembers > 4 * kWarp;
  static constexpr uint32_t kIsPutOff = 1 << kWidth, kWarpMasks = 2 << kWidth;

  // `Stretch::inside` for a slot that is not whole, with the flags kIsPutOff and kWarpMasks.
  JAXDENSE_FORMULA uint32_t EndAt(int slot) const {
    const int column = ColumnOf(slot);
    uint32_t end = !kIsAligned                 ? Strip::InsideFrom(column)
                   : column < Strip::Columns() ? kWholeVector
                                               : 0;
    // A warp whose lanes disagreed would go both ways, and keep its team waiting.
    if (kSparesMasks && __any_sync(~0u, end && end != kWholeVector)) end |= kWarpMasks;
    if (kPutOff && slot == kSlots - 1 && column < StartOf(first_)) end |= kIsPutOff;
    // To save one register, the compiler would work all this out again in each pass. It cannot
    // repeat a shuffle.
    return kRows.holds_columns && (kPutOff || kStrips > 1) ? __shfl_sync(~0u, end, Lane()) : end;
  }

  uint32_t first_ = 0;  // of the run's rows
  uint32_t ends_[Max(kEnds, 1)];
};

}  // namespace jaxdense::cuda
