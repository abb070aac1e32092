// The op `softmax`: from x to y.
#pragma once

#include "fused/rows/logits.h"

namespace jaxdense::cuda {

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  Team team(buffers);
  team.ForAllRows([&] {
    float sums[2] = {};
    const auto include = [&](const Vector& x, auto, float top) {
      JAXDENSE_FOR_VECTOR(i) AddExpTerms(x[i] - top, sums[0], sums[1]);
    };
    const float largest = PassOverLogits(
        team, sums, include, [](float* of, float fall) { RestateExpTerms(fall, of[0], of[1]); });
    const float excess = Excess<float>({sums[0], sums[1]});
    const float inverse = 1 / (1 + excess), log_total = Log1p(excess);
    team.Pass([&](auto at) {
      Vector y = team.Get<0>(at);
      JAXDENSE_FOR_VECTOR(i)
      y[i] = kRows.log ? y[i] - largest - log_total : Exp(y[i] - largest) * inverse;
      team.Set<0>(at, y);
    });
  });
}

}  // namespace jaxdense::cuda
