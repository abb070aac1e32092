// The blocks' parts of a norm's per-column gradients, which totals.h adds up.
#pragma once

#include "fused/rows/columns.h"

namespace jaxdense::cuda {

static_assert(kRows.holds_columns || !(kLayer.dbias || kLayer.dnorm_w || kLayer.dnorm_b));

// A sum over rows, for a result [parts, columns] that may be absent. Members hold their columns'
// sums in registers, and each block gives one part for each run.
class ColumnSums {
 public:
  JAXDENSE_FORMULA ColumnSums(const Buffers& buffers, int run, Slot parts) : is_wanted_(parts) {
    if (is_wanted_)
      part_ = buffers.As<float>(parts) + int64_t{run / kTeamsInBlock} * kColumns + Strip::Begin();
  }

  template <class At>
  JAXDENSE_FORMULA void Add(At at, const Vector& terms) {
    if (!is_wanted_) return;
    JAXDENSE_FOR_VECTOR(i) held_[at.slot][i] += terms[i];
  }

  JAXDENSE_FORMULA void Finish(const Team& team) const {
    if (!is_wanted_) return;
    if (kTeamsInBlock > 1 || kSortsRows) return AddTeamsAndStore(team);
    // The part has the number of one of the team's rows, and so starts as far into a vector.
    JAXDENSE_FOR(slot, kSlots) Store(held_[slot], team.ColumnOf(slot), slot < kWholeSlots);
  }

 private:
  template <int kCount>
  JAXDENSE_FORMULA void Store(const Floats<kCount>& sums, int column, bool is_whole) const {
    if constexpr (kCount == 8) {
      // Two lanes store each vector together, since half of a 32-byte sector is slow to write.
      const bool is_odd = Lane() & 1;
      Floats<4> of_even, of_odd;
      JAXDENSE_FOR(i, 4) {
        const float other = __shfl_xor_sync(~0u, is_odd ? sums[i] : sums[4 + i], 1);
        of_even[i] = is_odd ? other : sums[i], of_odd[i] = is_odd ? sums[4 + i] : other;
      }
      const int other = is_whole ? column + (is_odd ? -8 : 8) : __shfl_xor_sync(~0u, column, 1);
      Store(of_even, is_odd ? other + 4 : column, is_whole);
      Store(of_odd, is_odd ? column + 4 : other, is_whole);
    } else {
      const auto words = Packed<DType::kF32, kCount>::Of(sums);
      if (is_whole || (column >= 0 && column + kCount <= Strip::Columns()))
        return words.Store(part_ + column);
      words.StoreSome(part_ + column,
                      [&](int i) { return uint32_t(column + i) < Strip::Columns(); });
    }
  }

  // The teams' sums take the place of their rows, from where neighbours store neighbouring columns.
  JAXDENSE_FORMULA void AddTeamsAndStore(const Team& own_team) const {
    constexpr int kInSlot = kRows.team * kWidth, kOfTeam = kSlots * kInSlot;
    static_assert(!kRows.holds_columns || 4 * kTeamsInBlock * kOfTeam <= kSpec.mail_at);
    float* const own = Shared(0) + Thread() / kRows.team * kOfTeam + Thread() % kRows.team * kWidth;
    __syncthreads();
    JAXDENSE_FOR(slot, kSlots) ColumnWords::Of(held_[slot]).Store(own + slot * kInSlot);
    __syncthreads();
    const int first = own_team.first_row() - Team::InBlock(), start = Team::StartOf(first);
    const int own_column = Block() % kRows.cluster * kInSlot + Thread() + start;
    JAXDENSE_FOR(step, CeilDiv(kOfTeam, kThreads)) {
      const int place = step * kThreads + int(Thread());
      if (place >= kOfTeam) break;
      // The row's first vectors lie behind its last, which only the steps at the ends notice.
      const bool may_wrap = kPutOff && (step * kThreads < kPutOff * kWidth ||
                                        (step + 1) * kThreads + kPutOff * kWidth > kOfTeam);
      const auto wrapped = [&](int i, int end) { return may_wrap ? (i + end) % end : i; };
      const int offset = step * kThreads + step / kWidth * (kRows.cluster - 1) * kInSlot;
      const int column = wrapped(own_column + offset, kOfTeam * kRows.cluster);
      const bool is_whole = (step + 1) * kThreads <= kWholeSlots * kInSlot;
      if (!is_whole && column >= Strip::Columns()) continue;
      float total = 0;
      JAXDENSE_FOR(team, kTeamsInBlock) {
        const int shift = start - Team::StartOf(first + team);
        total += Shared(0)[team * kOfTeam + wrapped(place + shift, kOfTeam)];
      }
      (is_whole ? (part_ + own_column)[offset] : part_[column]) = total;
    }
  }

  bool is_wanted_;
  float* part_ = nullptr;
  Vector held_[kSlots] = {};
};

}  // namespace jaxdense::cuda
