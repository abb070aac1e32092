// The blocks' parts of a norm's per-column gradients, which totals.h adds up.
#pragma once

#include "fused/rows/columns.h"

namespace jaxdense::cuda {

inline constexpr int kSums =
    kRows.column_blocks ? 0 : bool(kLayer.dbias) + bool(kLayer.dnorm_w) + bool(kLayer.dnorm_b);
static_assert(kRows.holds_columns || kSums == 0);

// A sum over rows, for a result [parts, columns] that may be absent. Members hold their columns'
// sums in registers, and each block gives one part for each run.
class ColumnSums {
 public:
  JAXDENSE_FORMULA ColumnSums(const Buffers& buffers, int run, Slot parts)
      : is_wanted_(kSums && parts) {
    if (is_wanted_) part_ = buffers.As<float>(parts) + int64_t{run} * kColumns + Strip::Begin();
  }

  template <class At>
  JAXDENSE_FORMULA void Add(At at, const Vector& terms) {
    if (!is_wanted_) return;
    JAXDENSE_FOR_VECTOR(i) held_[at.slot][i] += terms[i];
  }

  // Ends the run.
  static JAXDENSE_FORMULA void Finish(const Team& team, const ColumnSums& dbias,
                                      const ColumnSums& dnorm_w, const ColumnSums& dnorm_b) {
    const auto for_sums = [&](const auto& visit) {
      int number = 0;
      if (kLayer.dbias) visit(dbias, number++);
      if (kLayer.dnorm_w) visit(dnorm_w, number++);
      if (kLayer.dnorm_b) visit(dnorm_b, number++);
    };
    if constexpr (kSums > 0 && kTeamsInBlock == 1 && !kSortsRows) {
      for_sums([&](const ColumnSums& sums, int) { sums.StoreOwn(team); });
    } else if constexpr (kSums > 0) {
      // The teams' sums take the place of their rows, as many at once as fit.
      constexpr int kFloats = kTeamsInBlock * kOfTeam, kAtOnce = kSpec.mail_at / (4 * kFloats);
      static_assert(kSums == 0 || kAtOnce > 0);
      JAXDENSE_FOR(turn, CeilDiv(kSums, kAtOnce)) {
        MeetOtherTeams();
        for_sums([&](const ColumnSums& sums, int i) {
          if (i / kAtOnce == turn) sums.Share(Shared(0) + i % kAtOnce * kFloats);
        });
        MeetOtherTeams();
        for_sums([&](const ColumnSums& sums, int i) {
          if (i / kAtOnce == turn) sums.AddTeamsAndStore(team, Shared(0) + i % kAtOnce * kFloats);
        });
      }
    }
  }

 private:
  static constexpr int kInSlot = kRows.team * kWidth, kOfTeam = kSlots * kInSlot;

  // One barrier is enough. But if the teams have passed their own ones unequally often, Compute
  // Sanitizer's racecheck reports races across it.
  static JAXDENSE_FORMULA void MeetOtherTeams() {
    __syncthreads();
    if (kTeamsInBlock > 1 && Team::kWarps > 1 && Team::kCluster == 1) __syncthreads();
  }

  // The part has the number of one of the team's rows, and so starts as far into a vector.
  JAXDENSE_FORMULA void StoreOwn(const Team& team) const {
    JAXDENSE_FOR(slot, kSlots) Store(held_[slot], team.ColumnOf(slot), slot < kWholeSlots);
  }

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

  JAXDENSE_FORMULA void Share(float* shared) const {
    float* const own = shared + Thread() / kRows.team * kOfTeam + Thread() % kRows.team * kWidth;
    JAXDENSE_FOR(slot, kSlots) {
      if constexpr (kWidth == 8) {
        // Half of the lanes store their second quad first, which avoids the others' banks.
        const int first = Lane() & 4;
        JAXDENSE_FOR(half, 2) {
          Floats<4> quad;
          JAXDENSE_FOR(i, 4) quad[i] = first == 4 * half ? held_[slot][i] : held_[slot][4 + i];
          Packed<DType::kF32, 4>::Of(quad).Store(own + slot * kInSlot + (first ^ 4 * half));
        }
      } else {
        ColumnWords::Of(held_[slot]).Store(own + slot * kInSlot);
      }
    }
  }

  // Neighbouring threads store neighbouring columns.
  JAXDENSE_FORMULA void AddTeamsAndStore(const Team& own_team, const float* shared) const {
    const int first = own_team.first_row() - Team::Offset(), start = Team::StartOf(first);
    const int own_column = Block() % kRows.cluster * kInSlot + Thread() + start;
    JAXDENSE_FOR(step, CeilDiv(kOfTeam, kThreads)) {
      const int place = step * kThreads + int(Thread());
      if (place >= kOfTeam) break;
      // The row's first vectors lie behind its last, which only the steps at the ends notice.
      const bool may_wrap = kPutOff && (step * kThreads < kPutOff * kWidth ||
                                        (step + 1) * kThreads + kPutOff * kWidth > kOfTeam);
      const auto wrapped = [&](uint32_t i, uint32_t end) -> int {
        return may_wrap ? Min(Min(i, i + end), i - end) : i;
      };
      const int offset = step * kThreads + step / kWidth * (kRows.cluster - 1) * kInSlot;
      const int column = wrapped(own_column + offset, kOfTeam * kRows.cluster);
      const bool is_whole = (step + 1) * kThreads <= kWholeSlots * kInSlot;
      if (!is_whole && column >= Strip::Columns()) continue;
      float total = 0;
      JAXDENSE_FOR(team, kTeamsInBlock) {
        const int shift = start - Team::StartOf(first + Team::Offset(team));
        total += shared[team * kOfTeam + wrapped(place + shift, kOfTeam)];
      }
      (is_whole ? (part_ + own_column)[offset] : part_[column]) = total;
    }
  }

  bool is_wanted_;
  float* part_ = nullptr;
  Vector held_[kSlots] = {};
};

}  // namespace jaxdense::cuda
