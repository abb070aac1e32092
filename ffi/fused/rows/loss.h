// The op `loss`: from the outputs and any targets to each row's loss, and any gradient.
#pragma once

#include "fused/loss_operands.h"
#include "fused/rows/team.h"

namespace jaxdense::cuda {

inline constexpr bool kHasTargets = static_cast<bool>(kRows.inputs[1]);

// Smoothed. With labels, these are the targets of all other classes.
template <class At>
JAXDENSE_FORMULA Vector TargetsAt(const Team& team, const RowLoss<float>& row, At at) {
  Vector targets;
  if constexpr (kHasTargets) targets = team.Get<1>(at);
  JAXDENSE_FOR_VECTOR(i) targets[i] = kHasTargets ? row.Smooth(targets[i]) : row.lift;
  return targets;
}

// The sums of a cross-entropy, in which `shifted` is an output less `top`.
struct EntropySums {
  static constexpr bool kHasWeighted = kHasTargets || kLayer.label_smoothing != 0;

  float top = kLowest;
  float others = 0;  // the exponentials, but for those set apart
  // A tiny loss keeps its digits if the largest output stays out of `others`. With targets, this
  // counts such outputs, as in `ExpTerms`. With labels it is the label's output: unless that is the
  // largest, the loss is not tiny.
  float apart = 0;
  float weighted = 0;  // the targets times `shifted`
  float total_target = 0;

  // Restates the sums for a `top` that may have grown.
  JAXDENSE_FORMULA void Raise(float new_top) {
    const float fall = top - new_top;
    if (kHasTargets && fall != 0) others += apart, apart = 0;
    others *= Exp(fall);
    if (kHasWeighted) weighted += Weighted(total_target, fall);
    top = new_top;
  }

  JAXDENSE_FORMULA void Include(float output, float target, bool is_label) {
    const float shifted = output - top;
    if (kHasTargets) {
      AddExpTerms(shifted, apart, others);
    } else {
      const float exponential = Exp(shifted);
      if (is_label) apart = output;
      if (!is_label) others += exponential;
    }
    if (kHasWeighted) weighted += Weighted(target, shifted), total_target += target;
  }

  JAXDENSE_FORMULA void AddUp(Team& team) {
    constexpr int kCount = kHasWeighted ? 4 : 2;
    float sums[kCount];
    float* const own[] = {&others, &apart, &weighted, &total_target};
    JAXDENSE_FOR(i, kCount) sums[i] = *own[i];
    team.Reduce(sums);
    JAXDENSE_FOR(i, kCount) *own[i] = sums[i];
  }
};

// A row that is not staged is read only once, so each member follows its largest output so far.
JAXDENSE_FORMULA EntropySums SumsOfRow(Team& team, const RowLoss<float>& row) {
  EntropySums sums;
  if (kRows.stages) sums.top = team.LargestOf<0>();
  team.Pass([&](auto at) {
    const Vector z = AsLogits(team.Get<0>(at), at), t = TargetsAt(team, row, at);
    if (!kRows.stages) sums.Raise(LargestIn(z, sums.top));
    JAXDENSE_FOR_VECTOR(i) sums.Include(z[i], at(i) ? t[i] : 0, at.IsColumn(i, row.label));
  });
  if (!kRows.stages) sums.Raise(team.LargestAmong(sums.top));
  sums.AddUp(team);
  return sums;
}

JAXDENSE_FORMULA float CrossEntropyOfRow(Team& team, const RowLoss<float>& row) {
  const EntropySums sums = SumsOfRow(team, row);
  const float label_shifted = sums.apart - sums.top, own = Exp(label_shifted);
  const Categorical<float> all({kHasTargets ? sums.apart : own, sums.others},
                               kHasTargets ? sums.total_target : 1);
  if (kRows.outputs[0] && kLayer.weights && row.ignored) {
    team.Pass([&](auto at) { team.Set<0>(at, {}); });
  } else if (kRows.outputs[0]) {
    // The slope is linear in the exponential and the target.
    const float of_exponential = all.Slope(1.0f, 0.0f) * row.factor,
                of_others = all.Slope(0.0f, row.lift) * row.factor,
                of_label = all.Slope(own, row.Smooth(1.0f)) * row.factor;
    team.Pass([&](auto at) {
      Vector z = team.Get<0>(at);
      const Vector t = TargetsAt(team, row, at);
      JAXDENSE_FOR_VECTOR(i) {
        const float exponential = Exp(z[i] - sums.top);
        z[i] = kHasTargets ? all.Slope(exponential, t[i]) * row.factor
                           : exponential * of_exponential + of_others;
      }
      // Within the loop above, this choice would become a branch around each exponential.
      if (!kHasTargets && at.HasColumn(row.label)) {
        JAXDENSE_FOR_VECTOR(i) z[i] = at.IsColumn(i, row.label) ? of_label : z[i];
      }
      team.Set<0>(at, z);
    });
  }
  return all.Shared() - sums.weighted - (kHasTargets ? 0 : Weighted(row.keep, label_shifted));
}

JAXDENSE_FORMULA float ElementLossesOfRow(Team& team, const RowLoss<float>& row) {
  float sum[] = {0};
  team.Pass([&](auto at) {
    Vector z = team.Get<0>(at);
    const Vector t = TargetsAt(team, row, at);
    JAXDENSE_FOR_VECTOR(i) {
      const Curve<float> term = ElementLoss(kLayer.loss, float(kLayer.delta), z[i], t[i]);
      sum[0] += at(i) ? term.value : 0;
      z[i] = kLayer.weights && row.ignored ? 0 : term.slope * row.factor;
    }
    team.Set<0>(at, z);
  });
  team.Reduce(sum);
  return sum[0];
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  const LossOptions options = LossOptionsFrom(buffers);
  Team team(buffers);
  team.ForAllRows([&] {
    const RowLoss<float> row(options, 0, team.has_row() ? team.row() : 0, kColumns);
    const float loss = kLayer.loss == LossKind::kCrossEntropy ? CrossEntropyOfRow(team, row)
                                                              : ElementLossesOfRow(team, row);
    if (Team::Member() == 0 && team.has_row())
      buffers.As<float>(kLayer.losses)[team.row()] =
          kLayer.weights && row.ignored ? 0 : loss * row.factor;
  });
}

}  // namespace jaxdense::cuda
