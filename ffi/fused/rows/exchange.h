// How a team's members combine their numbers, within a warp, a block or a cluster. team.h has the
// terms.
#pragma once

#include "fused/rounds.h"
#include "fused/rows/dealing.h"

namespace jaxdense::cuda {

inline constexpr int kTeamsInBlock = kThreads / kRows.team;

class Exchange {
 public:
  static constexpr int kCluster = kRows.is_measured || kHasMail ? 1 : kRows.cluster * kStrips;
  static constexpr int kWarps = kCluster * kRows.team / kWarp;  // that share a sum

  // Combines 1, 2 or 4 numbers over the team, in a fixed order, and gives all members the results.
  template <int kCount, class Combine = Add>
  JAXDENSE_FORMULA void Reduce(float (&values)[kCount], const Combine& combine = {},
                               float neutral = 0) {
    if constexpr (kWarps > 1) {
      const float own[] = {AcrossLanes<kCount, kWarp>(ShareOf(values, combine), combine)};
      JAXDENSE_FOR(turn, CeilDiv(kCluster * kCount, kWarp)) {
        if (const uint32_t i = turn * kWarp + Lane(); i < kCluster * kCount)
          rounds_.Send(i / kCount, OwnWarp() * kCount + i % kCount, own);
      }
      AllOfWarps<kWarps>(rounds_.Receive(kWarps * kCount), values, combine, neutral);
    } else {
      AllAcrossLanes<Min(kRows.team, kWarp)>(values, combine);
    }
  }

  JAXDENSE_FORMULA float SumOf(float own) {
    float sum[] = {own};
    Reduce(sum);
    return sum[0];
  }

  // Gives all members what each of the team's warps offers, as [kWarps, 4] in shared memory.
  JAXDENSE_FORMULA const float* Gather(const float (&offer)[4]) {
    if (Lane() < kCluster) rounds_.Send(Lane(), OwnWarp() * 4, offer);
    return rounds_.Receive(kWarps * 4);
  }

 protected:
  // All of a cluster's threads call it, before the first exchange.
  JAXDENSE_FORMULA void OpenExchange() const { rounds_.Open(); }

 private:
  // Among the warps that share a sum.
  static JAXDENSE_FORMULA uint32_t OwnWarp() {
    return Block() % kCluster * (kRows.team / kWarp) + Thread() % kRows.team / kWarp;
  }

  Rounds<kCluster, 4 * kWarps, (kWarps > 1 ? kTeamsInBlock : 1)> rounds_;
};

}  // namespace jaxdense::cuda
