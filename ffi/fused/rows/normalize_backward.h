// The op `normalize_backward` with a row norm: from x, dy and any dpre_norm to dx and dresidual,
// and to the per-column gradients or their parts.
#pragma once

#include "fused/rows/column_blocks.h"
#include "fused/rows/norm.h"
#include "fused/rows/parts.h"

namespace jaxdense::cuda {

JAXDENSE_FORMULA void DifferentiateRun(const Buffers& buffers, Team& team, RowNorm& norm, int run) {
  ColumnSums dbias(buffers, run, kLayer.dbias), dnorm_w(buffers, run, kLayer.dnorm_w),
      dnorm_b(buffers, run, kLayer.dnorm_b);
  const auto x = [&](auto at) { return norm.bias.Plus(team.Get<0>(at), at); };
  const auto before_activation = [&](auto at, const Vector& normalized) {
    const Vector affine = norm.Affine(normalized, at);
    Vector g = norm.Dropped(team.Get<1>(at), at);
    JAXDENSE_FOR_VECTOR(i) {
      g[i] = ActivateBackward(ActivationTag<kLayer.activation>{}, affine[i], g[i],
                              float(kLayer.coefficient));
    }
    return g;
  };
  Vector kept[kRows.keeps_slopes ? kSlots : 1];
  const auto of_normalized = [&](auto at) {
    const Vector g = before_activation(at, norm.Normalized(x(at)));
    if (kRows.keeps_slopes) kept[at.slot] = g;
    return norm.norm_w.Times(g, at);
  };
  norm.ForRows</*kIsBackward=*/true>(team, x, of_normalized, [&](RowCorrection<float> correction) {
    team.LastPass([&](auto at) {
      const Vector normalized = norm.Normalized(x(at));
      Vector g = kRows.keeps_slopes ? kept[at.slot] : before_activation(at, normalized), product;
      JAXDENSE_FOR_VECTOR(i) product[i] = g[i] * normalized[i];
      dnorm_b.Add(at, g), dnorm_w.Add(at, product);
      g = norm.norm_w.Times(g, at);
      JAXDENSE_FOR_VECTOR(i) g[i] = correction.Apply(g[i], normalized[i], norm.inverse);
      dbias.Add(at, g);
      if constexpr (kRows.inputs[2]) {
        const Vector direct = team.Get<2>(at);
        JAXDENSE_FOR_VECTOR(i) g[i] += direct[i];
      }
      team.Set<0>(at, g), team.Set<1>(at, g);
    });
  });
  ColumnSums::Finish(team, dbias, dnorm_w, dnorm_b);
}

// A template, so that a kernel without column blocks does not compile them.
template <int kAcross = kRows.column_vectors>
JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  if constexpr (kAcross > 0) {
    if (Block() >= kRowBlocks) return ColumnBlock<kAcross>(buffers, Block() - kRowBlocks).Sum();
  }
  ForNormRuns(buffers, [&](Team& team, RowNorm& norm, int run) {
    DifferentiateRun(buffers, team, norm, run);
  });
}

}  // namespace jaxdense::cuda
