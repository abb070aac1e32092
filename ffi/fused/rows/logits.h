// The pass over a row of logits that a softmax and a cross-entropy share.
#pragma once

#include "fused/rows/team.h"
#include "math/softmax.h"

namespace jaxdense::cuda {

// Returns the largest of the first input's row. Calls visit(logits, stretch, top) at each of this
// member's vectors, with minus infinity outside the row, and a `top` that no logit so far exceeds.
// A row that is not staged is read only once. Its `top` then grows, and each time
// restate(old less new) must correct the sums.
template <class Visit, class Restate>
JAXDENSE_FORMULA float PassOverLogits(Team& team, const Visit& visit, const Restate& restate) {
  const auto logits_at = [&](auto at) {
    Vector x = team.Get<0>(at);
    JAXDENSE_FOR_VECTOR(i) x[i] = at(i) ? x[i] : -kInfinity<float>;
    return x;
  };
  float top = kRows.stages ? -kInfinity<float> : kLowest;
  const auto raise = [&](float to) {
    if (!kRows.stages) restate(top - to);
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
  if (kRows.stages) team.Pass([&](auto at) { raise_over(logits_at(at)); }), agree();
  team.Pass([&](auto at) {
    const Vector logits = logits_at(at);
    if (!kRows.stages) raise_over(logits);
    visit(logits, at, top);
  });
  if (!kRows.stages) agree();
  return top;
}

}  // namespace jaxdense::cuda
