// How the row-wise kernels read each byte once, in vectors of 16 bytes, at any width.
//
// A row belongs to a team: part of a warp, some warps, or a cluster of blocks. Its members take the
// row's vectors in turn, so a member has one in each `slot`. It copies them to a place of its own
// in shared memory, which needs no barrier and no registers, and makes its passes over them there.
// Meanwhile the team's next rows can be on their way. Without stages, a row is read in each pass:
// that suits one that is too long, or needs only one pass.
//
// A team takes its rows in runs, whose rows all start equally far into a vector, so that a member
// keeps its columns. Short unaligned rows go another way, in sheets, and wide ones in strips.
#pragma once

#include "fused/rows/exchange.h"
#include "fused/rows/sheet.h"

namespace jaxdense::cuda {

inline constexpr int kSets = kRowBlocks / (kRows.cluster * kStrips);  // of blocks that share rows
inline constexpr int kTeams = kSets * kTeamsInBlock;
inline constexpr int kAhead = Max(kRows.stages - 1, 0);          // the rows that are fetched early
inline constexpr int kLead = kHasMail ? Max(kAhead - 1, 1) : 0;  // and that are measured early
// The teams take the rows in turn, which gives each a single run, if their number is a multiple of
// the period. Any beyond such a multiple share the first rows instead, sorted by their start.
inline constexpr bool kSortsRows = kTeams % kPeriod != 0 && kTeams < kLayer.rows;
static_assert(!kSortsRows || kTeamsInBlock == 1);
static_assert(!kRows.spreads || !kHasSheets);
static_assert(kStrips == 1 || (kRows.team >= kWarp && kRows.cluster == 1 && kLead <= kAhead));

class Team : public Dealing, public Exchange {
 public:
  JAXDENSE_FORMULA explicit Team(const Buffers& buffers) : buffers_(buffers) {}

  // How many rows one of a block's teams is behind the first.
  //
  // If they spread, all blocks' first teams take neighbouring rows, and then all second ones. A
  // last turn with few rows then gives each block some, and not a few blocks all. In a sheet, a
  // warp's teams take rows that lie some way apart, so that their elements are in different banks.
  static JAXDENSE_FORMULA uint32_t Offset(uint32_t team = Thread() / kRows.team) {
    if constexpr (kHasSheets && kRows.team < kWarp) {
      constexpr int kInWarp = kWarp / kRows.team, kWarps = kThreads / kWarp;
      constexpr int kInWord = 4 / ByteWidth(kRows.inputs[0].dtype);
      constexpr int kApart =
          Max(1, Min(kWarps & -kWarps, kRows.team * kInWord / (kColumns & -kColumns)));
      const uint32_t warp = team / kInWarp;
      return (warp / kApart * kInWarp + team % kInWarp) * kApart + warp % kApart;
    }
    return kRows.spreads ? team * kSets : team;
  }

  // Calls body(number) at each of the block's runs. All sets' runs are numbered without a gap, so
  // one may be empty.
  template <class Body>
  JAXDENSE_FORMULA void ForRuns(const Body& body) {
    if constexpr (kSortsRows) {
      constexpr int kSharing = kTeams % kPeriod, kInTurn = kTeams - kSharing;
      constexpr int kSorted = Max<int>(kLayer.rows - CeilDiv(kLayer.rows, kTeams) * kInTurn, 0);
      constexpr int kAlike = Max<int>(CeilDiv(kSorted, kPeriod), 1);
      // Both kinds of team go through one loop, so that the body is compiled once.
      const bool shares = Index() >= kInTurn;
      const auto sorted_before = [&](uint64_t team) -> int {
        return shares ? (team - kInTurn) * kAlike * kPeriod / kSharing : 0;
      };
      const int begin = sorted_before(Index()), end = sorted_before(Index() + 1);
      if (!shares) least_ = kSorted, onward_ = -kInTurn;
      OpenExchange();
#pragma unroll 1
      for (int start = begin / kAlike; start <= Min(end / kAlike, kPeriod - 1); ++start) {
        if (shares) end_ = Min(kSorted, start + kPeriod * Min(end - start * kAlike, kAlike));
        BeginRun(shares ? start + kPeriod * Max(begin - start * kAlike, 0)
                        : kLayer.rows - 1 - Index());
        body(Index() + start);
        __syncthreads();  // the body may have lent the rows' places to others
      }
    } else {
      BeginRun(Index() * (kRows.spreads ? 1 : kTeamsInBlock) + Offset());
      body(Index());
    }
  }

  // Calls body() at each of the run's rows. Teams that share a warp go in step, so one may have no
  // row. It then takes part in sums, but its passes are empty.
  template <class Body>
  JAXDENSE_FORMULA void ForRows(const Body& body) {
    constexpr uint32_t kTurns = CeilDiv(kLayer.rows, kStep);
    FetchBeforeFirstTurn(kAtStart, kAhead);
#pragma unroll 1
    for (uint32_t turn = 0; turn < kTurns; ++turn, Advance()) {
      if ((kSortsRows || kTurns > 1) && !IsInRun(row_ - Offset())) break;
      if (!kRefills || turn == 0) Fetch(kAhead);
      if (!kSortsRows && turn == 0) OpenExchange();
      if (kHasSheets) WaitForCopies<kAhead>(), __syncthreads();
      if (kMembers < kWarp || has_row()) Keep(), body();
      if (kHasSheets) FlushSheets();
    }
  }

  // ForRows for strips with mail. That is slow, so add_up(sums) goes over each row kLead turns
  // before body(sums) gets the totals of all strips.
  template <int kCount, class Sums, class Body>
  JAXDENSE_FORMULA void ForRowsByMail(const Sums& add_up, const Body& body) {
    // A wait for the mail before each fetch keeps aligned rows, which are quick, from crowding the
    // memory. Others are better off if they wait after add_up.
    constexpr bool kCollectsFirst = kLead > 1 && kIsAligned;
    FetchBeforeFirstTurn(kAtStart, kAhead);
#pragma unroll 1
    for (int turn = -kLead; turn < 0 || IsInRun(row_ - Offset()); ++turn, Advance()) {
      __syncthreads();  // only for speed: teams that drift apart are up to 5% slower
      float totals[kCount] = {}, sums[kCount];
      const bool collects = turn >= 0 && has_row();
      Strip::Letters<kCount> letters;
      const auto look = [&] {
        if (collects) letters = Strip::Look<kCount>(buffers_, row_, 0);
      };
      const auto collect = [&] {
        if (collects) Strip::Collect(buffers_, row_, 0, letters, totals);
      };
      // Loads return in order, so sums that have had time to arrive go before the next row.
      if (kLead > 1) look();
      if (kCollectsFirst) collect();
      Fetch(kAhead);
      WaitForCopies<kAhead - kLead>();
      looks_ahead_ = kLead;
      add_up(sums), Reduce(sums);
      if (speaks_for_row()) Strip::Post(buffers_, row(), 0, sums);
      looks_ahead_ = 0;
      if (kLead == 1) look();
      if (!kCollectsFirst) collect();
      if (turn >= 0) body(totals);
    }
  }

  // For a kernel that keeps nothing about its columns.
  template <class Body>
  JAXDENSE_FORMULA void ForAllRows(const Body& body) {
    ForRuns([&](int) { ForRows(body); });
  }

  JAXDENSE_FORMULA uint32_t row() const { return row_ + looks_ahead_ * onward_; }
  JAXDENSE_FORMULA bool has_row() const {
    if (looks_ahead_) return IsInRun(row());
    return kSortsRows || kLayer.rows % kTeams == 0 || row_ < kLayer.rows;
  }

  // True in one member of a team that has a row.
  JAXDENSE_FORMULA bool speaks_for_row() const { return Member() == 0 && has_row(); }

  // Whether a flag that a team's members agree on is set in any team of the same warp.
  static JAXDENSE_FORMULA bool AnyInWarp(bool flag) {
    return kMembers < kWarp ? __any_sync(~0u, flag) : flag;
  }

  // ForColumns, in the current row.
  template <class Visit>
  JAXDENSE_FORMULA void Pass(const Visit& visit) const {
    if (kRows.stages) WaitForCopies<kAhead>();
    if (has_row()) ForColumns(visit);
  }

  // A pass after which the row is not read again.
  template <class Visit>
  JAXDENSE_FORMULA void LastPass(const Visit& visit) const {
    Pass([&](auto at) {
      visit(at);
      if (kRefills && IsInRun(row_ + onward_)) FetchInputs(1, at);
    });
    if (kRefills) CommitCopies();
  }

  // Elements outside the row are arbitrary.
  template <int kInput, class At>
  JAXDENSE_FORMULA Vector Get(At at) const {
    if constexpr (kRows.keeps_row && kInput == 0) return kept_first_[at.slot].Widened();
    if constexpr (kRows.keeps_row && kInput == 1) return kept_second_[at.slot].Widened();
    return Read<kInput>(at).Widened();
  }

  template <int kOutput, class At>
  JAXDENSE_FORMULA void Set(At at, const Vector& values) const {
    if constexpr (constexpr Slot kSlot = kRows.outputs[kOutput]; kSlot) {
      const auto packed = Packed<kSlot.dtype, kWidth>::Of(values);
      void* const to = kHasSheets ? Staged<kOutput>(0, at) : In(kSlot, 0, at);
      const bool is_whole = kHasSheets ? At::kIsWhole : at.IsInside();  // pairs need no branch
      is_whole ? packed.Store(to) : packed.StoreSome(to, at);
    }
  }

  // For a row's second sums. Like Reduce, but also over strips that trade theirs by mail.
  template <int kCount>
  JAXDENSE_FORMULA void AddUpAgain(float (&sums)[kCount]) {
    Reduce(sums);
    if (!kHasMail) return;
    if (speaks_for_row()) Strip::Post(buffers_, row_, /*round=*/1, sums);
    if (has_row()) Strip::Collect(buffers_, row_, 1, Strip::Look<kCount>(buffers_, row_, 1), sums);
  }

 private:
  static constexpr int kInputs = 3, kStages = kAhead + 1;
  static constexpr int kStep = kSortsRows ? kPeriod : kTeams;       // between a run's rows
  static constexpr bool kDescends = kRows.descends && !kSortsRows;  // or ForRuns sets the order
  // The rows that a run fetches before it loads its columns. The barrier for shared columns waits
  // until all their copies have started, so it follows the first row, unless that has few bytes.
  static constexpr bool kHasFewBytes = !kRows.inputs[1] && kWidth == 8;
  static constexpr int kAtStart =
      kRows.columns_at && !kHasFewBytes ? Min(kLead + 1, kAhead) : kAhead;
  // Where only one row fits, the next takes each of its places as soon as that is free.
  static constexpr bool kRefills = kRows.holds_columns && kRows.stages == 1;
  static_assert(!kRefills || (kTeamsInBlock == 1 && !kHasSheets));
  // Where a run's rows start differently far into a line, a warp's lanes trade places to match.
  static constexpr bool kRotates = kRows.stages > 1 && !kHasSheets && kRows.team >= kWarp &&
                                   int64_t{kTeams} * kColumns % kLine != 0;

  // Among all sets.
  static JAXDENSE_FORMULA uint32_t Index() {
    return (kDescends ? DescendingBlock() : Block()) / (kRows.cluster * kStrips);
  }

  // A row number that falls below 0 wraps around, and so lies past the run's end.
  JAXDENSE_FORMULA bool IsInRun(uint32_t row) const { return row >= least_ && row < end_; }

  JAXDENSE_FORMULA void BeginRun(uint32_t row) {
    if (kDescends && kTeams < kLayer.rows)
      row += (kLayer.rows - 1 - (row - Offset())) / kStep * kStep;
    row_ = row;
    start_ = Position{row} * kColumns + Strip::Begin() + StartOf(row) + Member() * kWidth;
    DealFrom(row);
    JAXDENSE_FOR(stage, kStages) stages_[stage] = SharedMemory() + stage * StageBytes();
    row_ -= kLead * onward_, start_ = StartAhead(-kLead);
    FetchBeforeFirstTurn(kLead, kAtStart);
  }

  JAXDENSE_FORMULA void FetchBeforeFirstTurn(int begin, int end) const {
    JAXDENSE_FOR(i, end - begin) Fetch(begin + i);
  }

  JAXDENSE_FORMULA void Advance() {
    row_ += onward_, start_ = StartAhead(1);
    char* const free = stages_[0];
    JAXDENSE_FOR(stage, kAhead) stages_[stage] = stages_[stage + 1];
    stages_[kAhead] = free;
  }

  JAXDENSE_FORMULA Position StartAhead(int ahead) const {
    return start_ + Position(int(ahead * onward_)) * kColumns;
  }

  // A member's bytes in one slot of the inputs before `input`.
  static JAXDENSE_INLINE constexpr int BytesBefore(int input) {
    int bytes = 0;
    for (int i = 0; i < input; ++i) bytes += kWidth * ByteWidth(kSpec.rows.inputs[i].dtype);
    return bytes;
  }

  static JAXDENSE_FORMULA int StageBytes() {
    constexpr int kBytes = BytesBefore(kInputs) * kSlots * kThreads;
    static_assert(kRows.stages * kBytes <= kSpec.mail_at);
    return kBytes;
  }

  // Here and below, `ahead` counts the team's rows from the current one.
  template <int kInput>
  JAXDENSE_FORMULA char* StageOf(int ahead) const {
    constexpr int kBefore = BytesBefore(kInput);
    return stages_[ahead % kStages] + kBefore * kSlots * kThreads;
  }

  template <int kInput, class At>
  JAXDENSE_FORMULA char* Staged(int ahead, At at) const {
    const uint32_t own =
        kRotates ? Thread() / kWarp * kWarp | uint32_t(StartAhead(ahead)) / kWidth % kWarp
                 : Thread();
    constexpr int kOwn = BytesBefore(kInput + 1) - BytesBefore(kInput);
    const uint32_t place = kHasSheets ? Offset() * kColumns + at.column : at.slot * kThreads + own;
    return StageOf<kInput>(ahead) + place * (kHasSheets ? kOwn / kWidth : kOwn);
  }

  template <int kInput, class At>
  JAXDENSE_FORMULA Stored<kInput> Read(At at) const {
    using Words = Stored<kInput>;
    // Another team may be writing to the rest of a pair.
    if (kHasSheets && !At::kIsWhole) return Words::LoadEnd(Staged<kInput>(0, at), at);
    if (kRows.stages) return Words::Load(Staged<kInput>(looks_ahead_, at));
    const void* const from = In(kRows.inputs[kInput], 0, at);
    return LiesInArray(0, at) ? Words::Load(from) : Words::LoadEnd(from, at);
  }

  // Both passes need the first two inputs. If those stay in registers, they are widened only once.
  JAXDENSE_FORMULA void Keep() {
    if constexpr (kRows.keeps_row) {
      WaitForCopies<kAhead>();
      const auto keep = [&](auto at) {
        kept_first_[at.slot] = Read<0>(at);
        if constexpr (kRows.inputs[1]) kept_second_[at.slot] = Read<1>(at);
      };
      JAXDENSE_FOR(slot, kSlots) {
        const int column = ColumnOf(slot);
        if (kHasSheets && slot >= kWholeSlots) {
          keep(Stretch<true>{slot, column, Strip::InsideFrom(column)});
        } else {
          keep(Stretch<false>{slot, column});
        }
      }
    }
  }

  // Of the block's rows in `matrix`.
  template <int kInput>
  JAXDENSE_FORMULA auto SheetOf(Slot matrix, int ahead) const {
    return Sheet<kRows.inputs[kInput].dtype, kTeamsInBlock * kColumns, kElements>(
        StageOf<kInput>(ahead), buffers_[matrix],
        int64_t{row_ + ahead * onward_ - Offset()} * kColumns);
  }

  JAXDENSE_FORMULA void FlushSheets() const {
    __syncthreads();
    ForNumbers<kInputs>([&](auto output) {
      constexpr int kOutput = decltype(output)::kValue;
      if constexpr (constexpr Slot kSlot = kRows.outputs[kOutput]; kHasSheets && kSlot) {
        static_assert(kSlot.dtype == kRows.inputs[kOutput].dtype);
        SheetOf<kOutput>(kSlot, 0).Flush();
      }
    });
  }

  template <class At>
  JAXDENSE_FORMULA Position PositionOf(int ahead, At at) const {
    return StartAhead(ahead) + (at.slot * kMembers * kWidth - (at.is_put_off ? kDealt : 0));
  }

  template <class At>
  JAXDENSE_FORMULA void* In(Slot matrix, int ahead, At at) const {
    // Counted from the first slot, the others are constants, and take no registers.
    const int offset = at.slot * kMembers * kWidth;
    if (at.slot < kSlots - 1 || !kPutOff)
      return (buffers_[matrix] + StartAhead(ahead) + offset).data;
    return (buffers_[matrix] + PositionOf(ahead, at)).data;
  }

  // The array's last vector may reach past its end.
  template <class At>
  JAXDENSE_FORMULA bool LiesInArray(int ahead, At at) const {
    constexpr int kRagged = kElements % kWidth;
    return At::kIsWhole || !kRagged || PositionOf(ahead, at) != kElements - kRagged;
  }

  // Calls visit(Number<i>) for each input i that is given.
  template <class Visit>
  static JAXDENSE_FORMULA void ForInputs(const Visit& visit) {
    ForNumbers<kInputs>([&](auto input) {
      if constexpr (kRows.inputs[decltype(input)::kValue]) visit(input);
    });
  }

  JAXDENSE_FORMULA void Fetch(int ahead) const {
    if (!kRows.stages) return;
    if (kRotates) __syncwarp();  // another lane may still be reading from the place
    if constexpr (kHasSheets) {
      ForInputs([&](auto input) {
        constexpr int kInput = decltype(input)::kValue;
        SheetOf<kInput>(kRows.inputs[kInput], ahead).Fetch();
      });
    } else if (IsInRun(row_ + ahead * onward_)) {
      ForColumns([&](auto at) { FetchInputs(ahead, at); });
    }
    CommitCopies();
  }

  template <class At>
  JAXDENSE_FORMULA void FetchInputs(int ahead, At at) const {
    const auto for_vectors = [&](const auto& move) {
      ForInputs([&](auto input) {
        constexpr int kInput = decltype(input)::kValue;
        move(Stored<kInput>{}, Staged<kInput>(ahead, at), In(kRows.inputs[kInput], ahead, at));
      });
    };
    // A copy could stop at the array's end, but Compute Sanitizer counts all its bytes as read.
    if (LiesInArray(ahead, at)) {
      for_vectors([](auto vector, void* to, const void* from) {
        CopyAsync<sizeof(vector), /*kWholeLine=*/true>(to, from, true);
      });
    } else {
      for_vectors(
          [&](auto vector, void* to, const void* from) { vector.LoadEnd(from, at).Store(to); });
    }
  }

  const Buffers& buffers_;
  Stored<0> kept_first_[kRows.keeps_row ? kSlots : 1];
  Stored<1> kept_second_[kRows.keeps_row ? kSlots : 1];
  // Of the run.
  uint32_t row_ = 0, least_ = 0, end_ = kLayer.rows, onward_ = kDescends ? -kStep : kStep;
  int looks_ahead_ = 0;  // by so many rows, in a pass
  // These follow from the row, but carrying them along saves each turn many instructions.
  Position start_ = 0;     // of this member's first slot, if that is not put off
  char* stages_[kStages];  // the current row's comes first
};

}  // namespace jaxdense::cuda
