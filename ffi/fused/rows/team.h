// How the row-wise kernels read each byte once, in vectors of 16 bytes, at any width.
//
// A row belongs to a team: part of a warp, some warps, or a cluster of blocks. Its members take the
// row's vectors in turn, so a member has one in each `slot`. It copies them to a place of its own
// in shared memory, which needs no barrier and no registers, and makes its passes over them there.
// Meanwhile the team's next rows can be on their way. A row too long for that is read in each pass.
//
// Vectors start at aligned addresses, even where rows do not. The first and the last then reach
// into the neighbouring rows, and only those are masked. A team's rows all start equally far into a
// vector, so a member keeps its columns.
#pragma once

#include "fused/packed.h"
#include "fused/rounds.h"

namespace jaxdense::cuda {

inline constexpr RowsSpec kRows = kSpec.rows;
inline constexpr LayerSpec kLayer = kSpec.layer;
inline constexpr int kColumns = kLayer.columns, kWidth = kRows.width, kSlots = kRows.slots;
inline constexpr int kMembers = kRows.team * kRows.cluster;
inline constexpr int kTeamsInBlock = kThreads / kRows.team;
inline constexpr int kTeams = kSpec.blocks / kRows.cluster * kTeamsInBlock;
inline constexpr bool kIsAligned = kColumns % kWidth == 0;

using Vector = Floats<kWidth>;

#define JAXDENSE_FOR_VECTOR(i) JAXDENSE_FOR(i, kWidth)

// A member's vector in a row. Only one with kMayOverhang can have elements outside it.
template <bool kMayOverhang>
struct Stretch {
  static constexpr bool kIsWhole = !kMayOverhang;
  int slot, column;

  JAXDENSE_FORMULA bool operator()(int i) const {
    return kIsWhole || static_cast<uint32_t>(column + i) < kColumns;
  }
  JAXDENSE_FORMULA bool IsInside() const { return (*this)(0) && (*this)(kWidth - 1); }
};

class Team {
 public:
  JAXDENSE_FORMULA explicit Team(const Buffers& buffers) : buffers_(buffers) {
    JAXDENSE_FOR(ahead, kAhead) Fetch(Index() + ahead * kTeams, ahead);
  }

  // Among all teams. It is also the first of this one's rows.
  static JAXDENSE_FORMULA uint32_t Index() {
    return Block() / kRows.cluster * kTeamsInBlock + Thread() / kRows.team;
  }
  static JAXDENSE_FORMULA uint32_t Member() {
    return Block() % kRows.cluster * kRows.team + Thread() % kRows.team;
  }

  // How far into a vector a team's rows start.
  static JAXDENSE_FORMULA int LeadOf(uint32_t team) { return team * (kColumns % kWidth) % kWidth; }

  // Calls visit(stretch) for each of this member's vectors, in any row.
  template <class Visit>
  static JAXDENSE_FORMULA void ForColumns(const Visit& visit) {
    constexpr int kFirstWhole = !kIsAligned, kEndWhole = kColumns / (kMembers * kWidth);
    const int lead = LeadOf(Index());
    const auto column = [&](int slot) { return int(slot * kMembers + Member()) * kWidth - lead; };
    const auto at_an_end = [&](int slot) {
      const Stretch<!kIsAligned> at{slot, column(slot)};
      if (at.column >= kColumns) return;
      // In a large team, most warps need no masks even here.
      if (!kIsAligned && kMembers > 4 * kWarp && at.IsInside()) {
        visit(Stretch<false>{slot, at.column});
      } else {
        visit(at);
      }
    };
    if (kFirstWhole) at_an_end(0);
    // Registers can only be indexed by constants.
    [[maybe_unused]] constexpr int kUnrolled = kRows.holds_columns || kSlots <= 8 ? kSlots : 4;
#pragma unroll kUnrolled
    for (int slot = kFirstWhole; slot < kEndWhole; ++slot)
      visit(Stretch<false>{slot, column(slot)});
    JAXDENSE_FOR(i, kSlots - Max(kFirstWhole, kEndWhole))
      at_an_end(Max(kFirstWhole, kEndWhole) + i);
  }

  // Calls body() at each of the team's rows. A block's teams go in step, so the last time some may
  // have none; they take part in sums, but their passes are empty.
  template <class Body>
  JAXDENSE_FORMULA void ForRows(const Body& body) {
    constexpr uint32_t kTurns = CeilDiv(kLayer.rows, kTeams);
#pragma unroll 1
    for (uint32_t turn = 0; turn < kTurns; ++turn, row_ += kTeams) {
      if (kTurns > 1 && row_ - Thread() / kRows.team >= kLayer.rows) break;
      Fetch(row_ + kAhead * kTeams, (turn + kAhead) % kStages);
      if (turn == 0) rounds_.Open();
      stage_ = turn % kStages;
      body();
    }
  }

  JAXDENSE_FORMULA uint32_t row() const { return row_; }
  JAXDENSE_FORMULA bool has_row() const { return kLayer.rows % kTeams == 0 || row_ < kLayer.rows; }

  // ForColumns, in the current row.
  template <class Visit>
  JAXDENSE_FORMULA void Pass(const Visit& visit) const {
    if (kRows.stages) WaitForCopies<kAhead>();
    if (has_row()) ForColumns(visit);
  }

  // Elements outside the row are arbitrary.
  template <int kInput, class At>
  JAXDENSE_FORMULA Vector Get(At at) const {
    using Stored = Packed<kRows.inputs[kInput].dtype, kWidth>;
    if (kRows.stages) return Stored::Load(Staged<kInput>(stage_, at.slot)).Widened();
    const void* const from = In(kRows.inputs[kInput], row_, at);
    return (at.IsInside() ? Stored::Load(from) : Stored::LoadSome(from, at)).Widened();
  }

  // Get, with minus infinity outside the row, which no maximum or sum of exponentials notices.
  template <int kInput, class At>
  JAXDENSE_FORMULA Vector GetLogits(At at) const {
    Vector x = Get<kInput>(at);
    JAXDENSE_FOR_VECTOR(i) x[i] = at(i) ? x[i] : -kInfinity<float>;
    return x;
  }

  template <int kOutput, class At>
  JAXDENSE_FORMULA void Set(At at, const Vector& values) const {
    if constexpr (constexpr Slot kSlot = kRows.outputs[kOutput]; kSlot) {
      const auto packed = Packed<kSlot.dtype, kWidth>::Of(values);
      void* const to = In(kSlot, row_, at);
      at.IsInside() ? packed.Store(to) : packed.StoreSome(to, at);
    }
  }

  // Combines 1, 2 or 4 numbers over the team, in a fixed order, and gives all members the results.
  template <int kCount, class Combine = Add>
  JAXDENSE_FORMULA void Reduce(float (&values)[kCount], const Combine& combine = {},
                               float neutral = 0) {
    JAXDENSE_FOR(i, kCount) values[i] = AcrossLanes<1, Min(kRows.team, kWarp)>(values[i], combine);
    if constexpr (kMembers > kWarp) {
      constexpr int kWarps = kMembers / kWarp;
      const int first = Thread() / kRows.team * kWarps;
      if (Lane() < kRows.cluster) rounds_.Send(Lane(), (first + Member() / kWarp) * kCount, values);
      const float* const of_warps = rounds_.Receive(kWarps * kCount) + first * kCount;
      // Each thread reads a few warps' numbers itself. Many are shared out among the lanes.
      constexpr int kReaders = kWarps > 8 ? kWarp : 1;
      JAXDENSE_FOR(i, kCount) values[i] = neutral;
      JAXDENSE_FOR(turn, CeilDiv(kWarps, kReaders)) {
        if (const int warp = turn * kReaders + Lane() % kReaders; warp < kWarps) {
          const auto theirs = Packed<DType::kF32, kCount>::Load(of_warps + warp * kCount).Widened();
          JAXDENSE_FOR(i, kCount) values[i] = combine(values[i], theirs[i]);
        }
      }
      JAXDENSE_FOR(i, kCount) values[i] = AcrossLanes<1, kReaders>(values[i], combine);
    }
  }

  // The largest element of an input's row.
  template <int kInput>
  JAXDENSE_FORMULA float LargestOf() {
    float largest[] = {-kInfinity<float>};
    Pass([&](auto at) {
      const Vector x = GetLogits<kInput>(at);
      JAXDENSE_FOR_VECTOR(i) largest[0] = MaxOrNan(largest[0], x[i]);
    });
    Reduce(largest, Largest{}, -kInfinity<float>);
    return largest[0];
  }

 private:
  static constexpr int kInputs = 3, kAhead = Max(kRows.stages - 1, 0), kStages = kAhead + 1;

  // A member's bytes in one slot of the inputs before `input`.
  static JAXDENSE_INLINE constexpr int BytesBefore(int input) {
    int bytes = 0;
    for (int i = 0; i < input; ++i) bytes += kWidth * ByteWidth(kSpec.rows.inputs[i].dtype);
    return bytes;
  }

  template <int kInput>
  static JAXDENSE_FORMULA char* Staged(int stage, int slot) {
    constexpr int kBefore = BytesBefore(kInput), kOwn = BytesBefore(kInput + 1) - kBefore;
    constexpr int kAll = BytesBefore(kInputs);
    static_assert(kRows.stages * kAll * kSlots * kThreads <= kSpec.mail_at);
    return SharedMemory() + (stage * kAll + kBefore) * kSlots * kThreads +
           (slot * kThreads + Thread()) * kOwn;
  }

  template <class At>
  JAXDENSE_FORMULA void* In(Slot matrix, uint32_t row, At at) const {
    return (buffers_[matrix] + int64_t{row} * kColumns + at.column).data;
  }

  JAXDENSE_FORMULA void Fetch(uint32_t row, int stage) const {
    if (!kRows.stages) return;
    // The vectors of the rows after these may reach past the array's end.
    constexpr uint32_t kInnerRows = int64_t{kLayer.rows} * kColumns / kWidth * kWidth / kColumns;
    if (row < kLayer.rows) {
      ForColumns([&](auto at) {
        ForNumbers<kInputs>([&](auto input) {
          constexpr int kInput = decltype(input)::kValue;
          if constexpr (constexpr Slot kSlot = kRows.inputs[kInput]; kSlot) {
            using Stored = Packed<kSlot.dtype, kWidth>;
            char* const to = Staged<kInput>(stage, at.slot);
            const void* const from = In(kSlot, row, at);
            if (row < kInnerRows || at(kWidth - 1)) {
              CopyAsync<sizeof(Stored)>(to, from, true);
            } else {
              Stored::LoadSome(from, at).Store(to);
            }
          }
        });
      });
    }
    CommitCopies();
  }

  const Buffers& buffers_;
  Rounds<kRows.cluster, 4 * kThreads / kWarp * kRows.cluster> rounds_;
  uint32_t row_ = Index();
  int stage_ = 0;
};

}  // namespace jaxdense::cuda
