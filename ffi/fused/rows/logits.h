// The pass over a row of logits that a softmax and a cross-entropy share.
#pragma once

#include "fused/rows/team.h"
#include "math/softmax.h"

namespace jaxdense::cuda {

// Turns each member's `sums` about its own `top` into the team's, about the largest top, which it
// returns. A cluster's exchange is slow, so a warp's top travels with its sums.
template <int kCount, class Restate>
JAXDENSE_FORMULA float MergeInOneRound(Team& team, float top, float (&sums)[kCount],
                                       const Restate& restate) {
  float offer[4] = {AcrossLanes<1, kWarp>(top, Largest{})};
  restate(sums, top - offer[0]);
  JAXDENSE_FOR(i, kCount) offer[1 + i] = AcrossLanes<1, kWarp>(sums[i], Add{}), sums[i] = 0;
  const float* const offers = team.Gather(offer);
  const auto for_offers = [&](const auto& visit) {
    JAXDENSE_FOR(turn, CeilDiv(Team::kWarps, kWarp)) {
      if (const int warp = turn * kWarp + Lane(); warp < Team::kWarps)
        visit(Packed<DType::kF32, 4>::Load(offers + 4 * warp).Widened());
    }
  };
  for_offers([&](const Floats<4>& theirs) { top = MaxOrNan(top, theirs[0]); });
  top = AcrossLanes<1, kWarp>(top, Largest{});
  for_offers([&](Floats<4> theirs) {
    restate(theirs.values + 1, theirs[0] - top);
    JAXDENSE_FOR(i, kCount) sums[i] += theirs[1 + i];
  });
  AllAcrossLanes<kWarp>(sums, Add{});
  return top;
}

// Returns the largest of the first input's row, and leaves the team's `sums`. Calls
// visit(logits, stretch, top) at each of this member's vectors, with minus infinity outside the
// row, and a `top` that none of them exceeds. If that grows, restate(sums, old less new) must
// correct the sums. It does so at each vector of a row that is not staged, and so read only once.
template <int kCount, class Visit, class Restate>
JAXDENSE_FORMULA float PassOverLogits(Team& team, float (&sums)[kCount], const Visit& visit,
                                      const Restate& restate) {
  constexpr bool kHasOneRound = kRows.cluster > 1 && kCount < 4;
  constexpr bool kAgreesFirst = kRows.stages && !kHasOneRound;
  const auto logits_at = [&](auto at) {
    Vector x = team.Get<0>(at);
    JAXDENSE_FOR_VECTOR(i) x[i] = at(i) ? x[i] : -kInfinity<float>;
    return x;
  };
  float top = kAgreesFirst ? -kInfinity<float> : kLowest;
  const auto raise = [&](float to) {
    if (!kRows.stages) restate(sums, top - to);
    top = to;
  };
  const auto raise_over = [&](const Vector& logits) {
    float largest = top;
    JAXDENSE_FOR_VECTOR(i) largest = MaxOrNan(largest, logits[i]);
    raise(largest);
  };
  const auto agree = [&] {
    float largest[] = {top};
    team.Reduce(largest, Largest{}, -kInfinity<float>);
    raise(largest[0]);
  };
  if (kRows.stages) team.Pass([&](auto at) { raise_over(logits_at(at)); });
  if (kAgreesFirst) agree();
  team.Pass([&](auto at) {
    const Vector logits = logits_at(at);
    if (!kRows.stages) raise_over(logits);
    visit(logits, at, top);
  });
  if constexpr (kHasOneRound) return MergeInOneRound(team, top, sums, restate);
  if (!kAgreesFirst) agree();
  team.Reduce(sums);
  return top;
}

}  // namespace jaxdense::cuda
