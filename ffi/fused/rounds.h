// Mail for a loop: round after round, threads send numbers to the blocks of their cluster.
//
// Two boxes take turns. That is enough if every block hears from every other in each round: nobody
// can then send for round n + 2 before all have read round n. As in mail.h, no wait depends on
// earlier writes to global memory.
#pragma once

#include "fused/kernel.h"

namespace jaxdense::cuda {

// A box has kFloats numbers. Its barrier and the other's lie before them, from `kSpec.mail_at` on.
// A block's threads may form several teams, each with its own mail and its own pace.
template <int kCluster, int kFloats, int kTeams = 1>
class Rounds {
 public:
  JAXDENSE_FORMULA Rounds() {
    if constexpr (kCluster > 1) {
      if (Thread() % kTeamThreads == 0) {
        JAXDENSE_FOR(box, 2) CreateBarrier(Barrier(box), 1);
        PublishBarriers();
      }
      AnnounceToCluster();
    }
  }

  // Before the first Send.
  JAXDENSE_FORMULA void Open() const {
    if constexpr (kCluster > 1) {
      WaitForCluster();
      __syncthreads();  // this block's own threads see its barriers, too
    }
  }

  static JAXDENSE_FORMULA float* Box(uint32_t round) {
    return Shared(At() + 16) + round % 2 * kFloats;
  }

  template <int kCount>
  JAXDENSE_FORMULA void Send(int rank, int index, const float (&values)[kCount]) const {
    if constexpr (kCluster > 1) {
      SendToBlock(rank, Box(round_) + index, values, Barrier(round_));
    } else {
      *reinterpret_cast<AlignedWords<kCount>*>(Box(round_) + index) = WordsOf(values);
    }
  }

  // Ends a round that brings this block `count` numbers, and returns their box.
  JAXDENSE_FORMULA const float* Receive(int count) {
    if constexpr (kCluster > 1) {
      if (Thread() % kTeamThreads == 0) ArriveExpecting(Barrier(round_), 4 * count);
      WaitForPhase(Barrier(round_), round_ / 2 % 2);
    } else if constexpr (kTeams > 1) {
      SyncTeam<kTeams, kTeamThreads>(Thread() / kTeamThreads);
    } else {
      __syncthreads();
    }
    return Box(round_++);
  }

 private:
  static constexpr int kTeamThreads = kThreads / kTeams, kBytes = 16 + 2 * 4 * kFloats;
  static_assert(kSpec.mail_at + kTeams * kBytes <= kSpec.shared_bytes);

  static JAXDENSE_FORMULA int At() { return kSpec.mail_at + Thread() / kTeamThreads * kBytes; }

  static JAXDENSE_FORMULA uint64_t* Barrier(uint32_t round) {
    return Shared<uint64_t>(At()) + round % 2;
  }

  template <int kCount>
  static JAXDENSE_FORMULA AlignedWords<kCount> WordsOf(const float (&values)[kCount]) {
    AlignedWords<kCount> piece;
    JAXDENSE_FOR(i, kCount) piece.words[i] = BitCast<uint32_t>(values[i]);
    return piece;
  }

  uint32_t round_ = 0;
};

}  // namespace jaxdense::cuda
