// The op `softmax_backward`: from y and dy to dx.
#pragma once

#include "fused/rows/team.h"
#include "math/softmax.h"

namespace jaxdense::cuda {

// The pivot, which is a dominant element's dy or else 0, and the row's sum for dy less that pivot.
// The dominant term of that sum is 0. The others are linear in the pivot, so one pass finds both.
JAXDENSE_FORMULA Pair<float> PivotAndSum(Team& team) {
  float terms = 0, pivot = 0, rest = 0;  // `rest` is the sum of the other y
  team.Pass([&](auto at) {
    const Vector y = team.Get<0>(at), dy = team.Get<1>(at);
    JAXDENSE_FOR_VECTOR(i) {
      const bool is_dominant = !kRows.log && IsDominant(y[i]);
      if (at(i) && is_dominant) pivot = dy[i];
      if (at(i) && !is_dominant) terms += SoftmaxBackwardTerm(kRows.log, y[i], dy[i]), rest += y[i];
    }
  });
  if (kRows.log) return {0, team.SumOf(terms)};
  float sums[] = {terms, pivot, rest, 0};
  team.Reduce(sums);
  return {sums[1], sums[0] - sums[1] * sums[2]};
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  Team team(buffers);
  team.ForAllRows([&] {
    const Pair<float> found = PivotAndSum(team);
    const float pivot = found.first, sum = found.second;
    team.Pass([&](auto at) {
      const Vector y = team.Get<0>(at);
      Vector dx = team.Get<1>(at);
      const auto finish = [&](bool may_be_close) {
        JAXDENSE_FOR_VECTOR(i)
        dx[i] = SoftmaxBackward(kRows.log, y[i], dx[i] - pivot, sum, may_be_close);
        team.Set<0>(at, dx);
      };
      // At most one of a row's elements is close to 0, so in a long row few warps have any.
      bool may_be_close = !kRows.log || kColumns <= 512;
      JAXDENSE_FOR_VECTOR(i) may_be_close |= IsCloseToZero(y[i]);
      may_be_close ? finish(true) : finish(false);
    });
  });
}

}  // namespace jaxdense::cuda
