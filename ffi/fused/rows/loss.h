// The op `loss`: from the outputs and any targets to each row's loss, and any gradient.
#pragma once

#include "fused/loss_operands.h"
#include "fused/rows/team.h"

namespace jaxdense::cuda {

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  constexpr bool kHasTargets = static_cast<bool>(kRows.inputs[1]);
  const LossOptions options = LossOptionsFrom(buffers);
  Team team(buffers);
  team.ForAllRows([&] {
    const RowLoss<float> row(options, 0, team.has_row() ? team.row() : 0, kColumns);
    const bool is_ignored = kLayer.weights && row.ignored;
    // Calls visit(at, outputs, targets). Away from a label, the targets are a constant. In short
    // rows most of a warp's slots have some row's label, and would take both branches.
    const auto pass = [&](const auto& visit) {
      team.Pass([&](auto at) {
        const auto with = [&](Vector targets) {
          JAXDENSE_FOR_VECTOR(i) targets[i] = row.Smooth(targets[i]);
          visit(at, team.Get<0>(at), targets);
        };
        if constexpr (kHasTargets) {
          with(team.Get<1>(at));
        } else if (const uint32_t place = row.label - at.column; kRows.is_short || place < kWidth) {
          Vector hot;
          JAXDENSE_FOR_VECTOR(i) hot[i] = i == int(place);
          with(hot);
        } else {
          with({});
        }
      });
    };
    const auto set_gradient = [&](auto at, Vector slopes) {
      JAXDENSE_FOR_VECTOR(i) slopes[i] = is_ignored ? 0 : slopes[i] * row.factor;
      team.Set<0>(at, slopes);
    };

    float loss;
    if constexpr (kLayer.loss == LossKind::kCrossEntropy) {
      const float largest = team.LargestOf<0>();
      float sums[4] = {};  // two of the exponentials, the targets, and the shifted outputs by them
      pass([&](auto at, const Vector& z, const Vector& t) {
        const Vector logits = AsLogits(z, at);
        JAXDENSE_FOR_VECTOR(i) {
          AddExpTerms(logits[i] - largest, sums[0], sums[1]);
          if (kHasTargets) sums[2] += at(i) ? t[i] : 0;
          sums[3] += at(i) && t[i] != 0 ? t[i] * (logits[i] - largest) : 0;
        }
      });
      team.Reduce(sums);
      const Categorical<float> all({sums[0], sums[1]}, kHasTargets ? sums[2] : 1);
      loss = all.Shared() - sums[3];
      if (kRows.outputs[0]) {
        pass([&](auto at, Vector z, const Vector& t) {
          JAXDENSE_FOR_VECTOR(i) z[i] = all.Slope(Exp(z[i] - largest), t[i]);
          set_gradient(at, z);
        });
      }
    } else {
      float sum[] = {0};
      pass([&](auto at, Vector z, const Vector& t) {
        JAXDENSE_FOR_VECTOR(i) {
          const Curve<float> term = ElementLoss(kLayer.loss, float(kLayer.delta), z[i], t[i]);
          sum[0] += at(i) ? term.value : 0;
          z[i] = term.slope;
        }
        set_gradient(at, z);
      });
      team.Reduce(sum);
      loss = sum[0];
    }
    if (Team::Member() == 0 && team.has_row())
      buffers.As<float>(kLayer.losses)[team.row()] = is_ignored ? 0 : loss * row.factor;
  });
}

}  // namespace jaxdense::cuda
