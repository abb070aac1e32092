// Two ways to keep a ring of stages in shared memory filled while the tensor cores read them.
//
// A stage holds a piece of the columns' factor, then one of the rows'. A block calls Begin, then
// Open, and for each of its rounds Receive, Refill and Release. `arrived(round, piece)` sees the
// rows' piece, whose chunks a thread may touch if Factor::ForChunks gives them to it.
#pragma once

#include "fused/panels.h"

namespace jaxdense::cuda {

inline constexpr int kMaxStages = 8;

template <class Rows, class Columns, int kRounds>
struct Ring {
  static constexpr int kStages = Min(kSpec.tiling.stages, kRounds);
  static constexpr int kStageBytes = Columns::kBytes + Rows::kBytes;

  static JAXDENSE_FORMULA char* ColumnsOf(uint32_t round) {
    static_assert(kStages <= kMaxStages && kStages * kStageBytes <= kSpec.mail_at);
    return SharedMemory() + round % kStages * kStageBytes;
  }
  static JAXDENSE_FORMULA char* RowsOf(uint32_t round) {
    return ColumnsOf(round) + Columns::kBytes;
  }

  const Rows rows;
  const Columns columns;
};

// Every thread copies its chunks, and the block meets at a barrier in each round.
template <class Rows, class Columns, int kRounds>
struct CopiesByThreads : Ring<Rows, Columns, kRounds> {
  using Stages = Ring<Rows, Columns, kRounds>;
  static constexpr bool kRoundsFloats = false;
  static constexpr int kAhead = Stages::kStages == kRounds ? kRounds : Stages::kStages - 1;

  JAXDENSE_FORMULA void Begin() const {
#pragma unroll 1
    for (int round = 0; round < kAhead; ++round) Fetch(round);
  }

  JAXDENSE_FORMULA void Abandon() const { WaitForCopies<0>(); }

  template <class Arrived>
  JAXDENSE_FORMULA void Open(const Arrived& arrived) const {
    Await(0, arrived);
  }

  // mma.sync holds a thread up, so its copies go first. wgmma runs on while the thread copies.
  template <class Arrived>
  JAXDENSE_FORMULA void Receive(int round, const Arrived&) const {
    __syncthreads();
    if (!kSpec.tiling.warpgroups) Fetch(round + kAhead);
  }

  template <class Arrived>
  JAXDENSE_FORMULA void Refill(int round, const Arrived& arrived) const {
    if (kSpec.tiling.warpgroups) Fetch(round + kAhead);
    if (round + 1 < kRounds) Await(round + 1, arrived);
  }

  JAXDENSE_FORMULA void Release(int) const {}

  JAXDENSE_FORMULA void Fetch(int round) const {
    if (round < kRounds) {
      this->rows.Copy(Stages::RowsOf(round), round);
      this->columns.Copy(Stages::ColumnsOf(round), round);
    }
    CommitCopies();
  }

  template <class Arrived>
  JAXDENSE_FORMULA void Await(int round, const Arrived& arrived) const {
    WaitForCopies<kAhead - 1>();
    arrived(round, Stages::RowsOf(round));
    if constexpr (kSpec.tiling.warpgroups) PublishToWarpgroups();
  }
};

// Whole panels are ordered from the copy engine: the first stages by one thread, and later ones by
// all warps, so that none is held up for long. A stage has a barrier that says when it is full and
// one that says when it is free, so the warps need not keep in step.
template <class Rows, class Columns, int kRounds>
struct CopiesByEngine : Ring<Rows, Columns, kRounds> {
  using Stages = Ring<Rows, Columns, kRounds>;
  static constexpr bool kRoundsFloats = kType == DType::kF32;  // to TF32, on their way
  static constexpr int kStages = Stages::kStages, kWarps = kThreads / kWarp;
  static constexpr int kPanels = Columns::kPanels + Rows::kPanels;

  JAXDENSE_FORMULA void Begin() const {
    if (warp_ != 0 || !IsElected()) return;
    JAXDENSE_FOR(stage, kStages) {
      CreateBarrier(Full(stage), 1);
      if (kRounds > kStages) CreateBarrier(Free(stage), kWarps);
    }
    PublishBarriers();
#pragma unroll 1
    for (uint32_t round = 0; round < kStages; ++round) Fetch<1>(round, 0);
  }

  JAXDENSE_FORMULA void Abandon() const {
    __syncthreads();
    for (int round = 0; round < kStages; ++round) WaitForPhase(Full(round), 0);
  }

  template <class Arrived>
  JAXDENSE_FORMULA void Open(const Arrived&) const {
    __syncthreads();
  }

  template <class Arrived>
  JAXDENSE_FORMULA void Receive(uint32_t round, const Arrived& arrived) const {
    WaitForPhase(Full(round), round / kStages % 2);
    arrived(round, Stages::RowsOf(round));
  }

  // Fills the stage of the round before, which the other warps have most likely left by now.
  template <class Arrived>
  JAXDENSE_FORMULA void Refill(uint32_t round, const Arrived&) const {
    if (kRounds == kStages || warp_ >= kPanels || round - 1 >= kRounds - kStages) return;
    WaitForPhase(Free(round - 1), (round - 1) / kStages % 2);
    if (IsElected()) Fetch<kWarps>(round - 1 + kStages, warp_);
  }

  JAXDENSE_FORMULA void Release(int round) const {
    __syncwarp();
    if (round < kRounds - kStages && IsElected()) Arrive(Free(round));
  }

  // Orders every kStep-th panel of a stage, from `first` on.
  template <int kStep>
  JAXDENSE_FORMULA void Fetch(uint32_t round, uint32_t first) const {
    if (first == 0) ArriveExpecting(Full(round), Stages::kStageBytes);
    JAXDENSE_FOR(i, CeilDiv(kPanels, kStep)) {
      const uint32_t panel = first + i * kStep;
      if (panel < Columns::kPanels) {
        this->columns.Order(Stages::ColumnsOf(round), panel, round, Full(round));
      } else if (panel < kPanels) {
        this->rows.Order(Stages::RowsOf(round), panel - Columns::kPanels, round, Full(round));
      }
    }
  }

  static JAXDENSE_FORMULA uint64_t* Full(uint32_t round) {
    static_assert(kSpec.stage_barriers_at + 16 * kMaxStages <= kSpec.shared_bytes);
    return Shared<uint64_t>(kSpec.stage_barriers_at) + round % kStages;
  }
  static JAXDENSE_FORMULA uint64_t* Free(uint32_t round) { return Full(round) + kMaxStages; }

  const uint32_t warp_ = Uniform(Thread() / kWarp);
};

template <bool kByEngine, class Rows, class Columns, int kRounds>
struct Pipeline : CopiesByThreads<Rows, Columns, kRounds> {};

template <class Rows, class Columns, int kRounds>
struct Pipeline<true, Rows, Columns, kRounds> : CopiesByEngine<Rows, Columns, kRounds> {};

}  // namespace jaxdense::cuda
