// The op `normalize` with a row norm: from x and any residual to y and pre_norm.
#pragma once

#include "fused/rows/norm.h"

namespace jaxdense::cuda {

inline constexpr Slot kResidual = kRows.inputs[1];

JAXDENSE_FORMULA void NormalizeRun(const Buffers& buffers, Team& team, RowNorm& norm) {
  const auto pre_norm = [&](auto at) {
    Vector sum = team.Get<0>(at);
    if constexpr (kResidual) {
      const Vector residual = team.Get<1>(at);
      JAXDENSE_FOR_VECTOR(i) sum[i] += residual[i];
      sum = Packed<kResidual.dtype, kWidth>::Of(sum).Widened();
    }
    return sum;
  };
  const auto x = [&](auto at) { return norm.bias.Plus(pre_norm(at), at); };
  norm.ForRows</*kIsBackward=*/false>(team, x, nullptr, [&](RowCorrection<float>) {
    if (kRows.scalings && team.speaks_for_row() && Strip::Begin() == 0)
      buffers.As<Scaling>(kRows.scalings)[team.row()] = norm;
    team.LastPass([&](auto at) {
      const Vector sum = pre_norm(at);
      Vector y = norm.Affine(norm.Normalized(norm.bias.Plus(sum, at)), at);
      JAXDENSE_FOR_VECTOR(i)
      y[i] = Activate(ActivationTag<kLayer.activation>{}, y[i], float(kLayer.coefficient));
      team.Set<0>(at, norm.Dropped(y, at));
      team.Set<1>(at, sum);
    });
  });
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  ForNormRuns(buffers, [&](Team& team, RowNorm& norm, int) { NormalizeRun(buffers, team, norm); });
}

}  // namespace jaxdense::cuda
