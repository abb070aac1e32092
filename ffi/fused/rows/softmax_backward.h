// The op `softmax_backward`: from y and dy to dx.
#pragma once

#include "fused/rows/team.h"
#include "math/softmax.h"

namespace jaxdense::cuda {

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  Team team(buffers);
  const auto sum_of = [&](const auto& term) {
    float sum[] = {0};
    team.Pass([&](auto at) {
      const Vector y = team.Get<0>(at), dy = team.Get<1>(at);
      JAXDENSE_FOR_VECTOR(i) sum[0] += at(i) ? term(y[i], dy[i]) : 0;
    });
    team.Reduce(sum);
    return sum[0];
  };
  team.ForAllRows([&] {
    const float pivot =
        kRows.log ? 0 : sum_of([](float y, float dy) { return DominantTerm(y, dy); });
    const float sum =
        sum_of([&](float y, float dy) { return SoftmaxBackwardTerm(kRows.log, y, dy - pivot); });
    team.Pass([&](auto at) {
      const Vector y = team.Get<0>(at);
      Vector dx = team.Get<1>(at);
      JAXDENSE_FOR_VECTOR(i) dx[i] = SoftmaxBackward(kRows.log, y[i], dx[i] - pivot, sum);
      team.Set<0>(at, dx);
    });
  });
}

}  // namespace jaxdense::cuda
