// How a norm's per-column operands reach the members that need them.
//
// Where rows are not aligned, neither are a member's columns. Neighbouring members lie a whole
// vector apart, so a warp's load takes the cache as many turns for one column each as for four.
#pragma once

#include "fused/rows/team.h"

namespace jaxdense::cuda {

using ColumnWords = Packed<DType::kF32, kWidth>;

// Whether a quad of columns follows every member's vector in that slot.
JAXDENSE_FORMULA bool EndsEarly(int slot) {
  return ((slot + 1) * kMembers + kPutOff) * kWidth + 4 <= kNarrowest;
}

// Picks the columns from the aligned quads around them, but for those at the array's ends.
template <class At>
JAXDENSE_FORMULA Vector LoadColumns(const float* array, At at) {
  const float* const from = array + at.column;
  if (kIsAligned) return ColumnWords::Load(from).Widened();
  if (kHasSheets) {
    const auto has = [&](int i) { return at.slot < kWholeSlots || at(i); };
    return ColumnWords::LoadSome(from, has).Widened();
  }
  const bool is_inner =
      EndsEarly(at.slot) || (at.column >= 0 && at.column + kWidth + 4 <= Strip::Columns());
  const auto at_end = [&] {
    return ColumnWords::LoadSome(from, [&](int i) { return !is_inner && at(i); }).Widened();
  };
  // Columns that are held come without this branch, so that all their loads start together.
  if (!kRows.holds_columns && !is_inner) return at_end();
  // Only a group's part of an array can start unaligned.
  const uint32_t lead = (kSpec.has_groups ? reinterpret_cast<uint64_t>(from) / 4 : at.column) & 3;
  Floats<kWidth + 4> around{};
  if (is_inner) around = Packed<DType::kF32, kWidth + 4>::Load(from - lead).Widened();
  Vector own = at_end();
  JAXDENSE_FOR(i, kWidth + 1) around[i] = lead & 2 ? around[i + 2] : around[i];
  JAXDENSE_FOR_VECTOR(i) own[i] = !is_inner ? own[i] : lead & 1 ? around[i + 1] : around[i];
  return own;
}

// A block's own copy of the operands, from which several teams can take unaligned columns in fewer
// turns. Columns that are equally far into a vector lie side by side, in one plane.
class SharedColumns {
 public:
  static constexpr bool kIsUsed = kRows.columns_at != 0;

  // Starts the loads. Before the first row is fetched: they would queue behind it.
  JAXDENSE_FORMULA explicit SharedColumns(const Buffers& buffers) {
    constexpr bool kStartsAligned = !kSpec.has_groups || kColumns % 4 == 0;
    ForQuads([&](Slot operand, int column, Words& quad) {
      const float* const from = buffers.As<float>(operand) + Strip::Begin() + column;
      const auto has = [&](int i) { return Strip::Has(column + i); };
      quad = kStartsAligned && has(3) ? Words::Load(from) : Words::LoadEnd(from, has);
    });
  }

  // After the team has begun its run.
  JAXDENSE_FORMULA void Share() {
    ForQuads([&](Slot operand, int column, const Words& quad) {
      JAXDENSE_FOR(i, 4) PlaceOf(operand, column)[i * kPlane] = quad.Widened()[i];
    });
    if (kIsUsed) __syncthreads();
  }

  static JAXDENSE_FORMULA Vector Get(Slot operand, const Team& team, int slot) {
    // Only a vector that is put off lies before the first slot's.
    const int vectors =
        slot * kMembers - (team.ColumnOf(slot) < team.ColumnOf(0)) * kDealt / kWidth;
    Vector own;
    JAXDENSE_FOR_VECTOR(i) own[i] = PlaceOf(operand, team.ColumnOf(0) + i)[vectors];
    return own;
  }

 private:
  using Words = Packed<DType::kF32, 4>;
  static constexpr int kSteps = kIsUsed ? CeilDiv(Min(kColumns, kDealt), 4 * kThreads) : 1;
  // The padding puts a warp's neighbouring quads into different banks.
  static constexpr int kPlane = RoundUp(kSlots * kMembers, kWarp) + kWarp / kWidth;
  static constexpr int kOperands = bool(kLayer.bias) + bool(kLayer.norm_w) + bool(kLayer.norm_b);
  static_assert(!kIsUsed ||
                kRows.columns_at + 4 * kOperands * kWidth * kPlane <= kSpec.shared_bytes);

  static JAXDENSE_FORMULA float* PlaceOf(Slot operand, int column) {
    const auto precedes = [&](Slot other) { return other && other.index < operand.index; };
    const int before = precedes(kLayer.bias) + precedes(kLayer.norm_w) + precedes(kLayer.norm_b);
    const uint32_t place = column + kWidth;  // a row's first vector may start before it
    return Shared(kRows.columns_at) + (before * kWidth + place % kWidth) * kPlane + place / kWidth;
  }

  template <class Visit>
  JAXDENSE_FORMULA void ForQuads(const Visit& visit) {
    const auto for_operand = [&](Slot operand, Words* quads) {
      if (!kIsUsed || !operand) return;
      JAXDENSE_FOR(step, kSteps) {
        const int column = 4 * (step * kThreads + Thread());
        if (Strip::Has(column)) visit(operand, column, quads[step]);
      }
    };
    for_operand(kLayer.bias, quads_[0]);
    for_operand(kLayer.norm_w, quads_[1]);
    for_operand(kLayer.norm_b, quads_[2]);
  }

  Words quads_[3][kSteps];
};

// An operand [columns], which may be absent. Elements outside the row are arbitrary.
class ColumnOperand {
 public:
  JAXDENSE_FORMULA ColumnOperand(const Buffers& buffers, const Team& team, Slot operand)
      : array_(buffers.As<float>(operand) + (operand ? Strip::Begin() : 0)), is_given_(operand) {
    if (!kRows.holds_columns || !is_given_) return;
    JAXDENSE_FOR(slot, kSlots) {
      const int column = team.ColumnOf(slot);
      if constexpr (SharedColumns::kIsUsed) {
        held_[slot] = SharedColumns::Get(operand, team, slot);
      } else if (!kIsAligned || column < Strip::Columns()) {
        held_[slot] = LoadColumns(array_, Stretch<true>{slot, column, Strip::InsideFrom(column)});
      }
    }
  }

  template <class At>
  JAXDENSE_FORMULA Vector Plus(Vector x, At at) const {
    if (!is_given_) return x;
    const Vector own = Get(at);
    JAXDENSE_FOR_VECTOR(i) x[i] += own[i];
    return x;
  }

  template <class At>
  JAXDENSE_FORMULA Vector Times(Vector x, At at) const {
    if (!is_given_) return x;
    const Vector own = Get(at);
    JAXDENSE_FOR_VECTOR(i) x[i] *= own[i];
    return x;
  }

 private:
  template <class At>
  JAXDENSE_FORMULA Vector Get(At at) const {
    return kRows.holds_columns ? held_[at.slot] : LoadColumns(array_, at);
  }

  const float* array_;
  bool is_given_;
  Vector held_[kRows.holds_columns ? kSlots : 1];
};

}  // namespace jaxdense::cuda
