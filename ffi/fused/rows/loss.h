// The op `loss`: from the outputs and any targets to the losses, their gradient or their
// statistics.
#pragma once

#include "fused/rows/logits.h"
#include "fused/rows/slopes.h"

namespace jaxdense::cuda {

template <class At>
JAXDENSE_FORMULA Vector TargetsAt(const Team& team, At at) {
  if constexpr (kHasTargets) return team.Get<1>(at);
  return {};
}

// The sums of a cross-entropy, in which `shifted` is an output less `top`.
enum EntropySum {
  kOthers,  // the exponentials, but for those set apart
  // A tiny loss keeps its digits if the largest output stays out of kOthers. With targets, this
  // counts such outputs, as in `ExpTerms`. With labels it is the label's output: unless that is the
  // largest, the loss is not tiny.
  kApart,
  kWeighted,  // the targets times `shifted`
  kTotalTarget
};

struct EntropySums {
  static constexpr bool kHasWeighted = kHasTargets || kLayer.label_smoothing != 0;
  static constexpr int kCount = kHasWeighted ? 4 : 2;

  float top = 0, values[kCount] = {};

  static JAXDENSE_FORMULA void Restate(float* sums, float fall) {
    if (kHasTargets) RestateExpTerms(fall, sums[kApart], sums[kOthers]);
    if (!kHasTargets) sums[kOthers] *= Exp(fall);
    if (kHasWeighted) sums[kWeighted] += Weighted(sums[kTotalTarget], fall);
  }

  JAXDENSE_FORMULA void Include(float output, float shifted, float target, bool is_label) {
    float* const sums = values;
    if (kHasTargets) {
      AddExpTerms(shifted, sums[kApart], sums[kOthers]);
    } else {
      float exponential = Exp(shifted);
#ifdef JAXDENSE_FULL_PRECISION
      Pin(exponential);  // or the compiler branches around its many instructions
#endif
      if (is_label) sums[kApart] = output;
      if (!is_label) sums[kOthers] += exponential;
    }
    if (kHasWeighted) sums[kWeighted] += Weighted(target, shifted), sums[kTotalTarget] += target;
  }

  JAXDENSE_FORMULA float operator[](int sum) const { return sum < kCount ? values[sum] : 0; }
};

JAXDENSE_FORMULA EntropySums SumsOfRow(Team& team, const RowLoss<float>& row) {
  EntropySums sums;
  const auto include = [&](const Vector& z, auto at, float top) {
    const Vector t = TargetsAt(team, at);
    JAXDENSE_FOR_VECTOR(i)
    sums.Include(z[i], z[i] - top, at(i) ? row.Smooth(t[i]) : 0, at.IsColumn(i, row.label));
  };
  sums.top = PassOverLogits(team, sums.values, include, EntropySums::Restate);
  return sums;
}

JAXDENSE_FORMULA float CrossEntropyOfRow(const Buffers& buffers, Team& team,
                                         const RowLoss<float>& row) {
  const EntropySums sums = SumsOfRow(team, row);
  const float label_shifted = sums[kApart] - sums.top, own = Exp(label_shifted);
  const Categorical<float> all({kHasTargets ? sums[kApart] : own, sums[kOthers]},
                               kHasTargets ? sums[kTotalTarget] : 1);
  if (kRows.statistics && team.speaks_for_row())
    all.Keep(StatisticsOf(buffers, team.row()), sums.top, kHasTargets);
  if (kRows.outputs[0]) {
    const EntropySlopes slopes(row, sums.top, all);
    const float of_label = slopes.At(sums[kApart], row.Smooth(1.0f));
    team.Pass([&](auto at) {
      Vector z = team.Get<0>(at);
      const Vector t = TargetsAt(team, at);
      JAXDENSE_FOR_VECTOR(i)
      z[i] = kHasTargets ? slopes.At(z[i], row.Smooth(t[i])) : slopes.AtOther(z[i]);
      // Within the loop above, this choice would become a branch around each exponential.
      if (!kHasTargets && at.HasColumn(row.label)) {
        JAXDENSE_FOR_VECTOR(i) z[i] = at.IsColumn(i, row.label) ? of_label : z[i];
      }
      team.Set<0>(at, z);
    });
  }
  return all.Shared() - sums[kWeighted] - (kHasTargets ? 0 : Weighted(row.keep, label_shifted));
}

JAXDENSE_FORMULA float ElementLossesOfRow(Team& team, const RowLoss<float>& row) {
  float sum = 0;
  team.Pass([&](auto at) {
    Vector z = team.Get<0>(at);
    const Vector t = TargetsAt(team, at);
    JAXDENSE_FOR_VECTOR(i) {
      const Curve<float> term = ElementTerm(row, z[i], t[i]);
      sum += at(i) ? term.value : 0;
      z[i] = term.slope;
    }
    team.Set<0>(at, z);
  });
  return team.SumOf(sum);
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  const LossOptions options = LossOptionsFrom(buffers);
  Team team(buffers);
  float total = 0;
  team.ForAllRows([&] {
    const RowLoss<float> row(options, 0, team.has_row() ? team.row() : 0, kColumns);
    const float sum =
        kIsCategorical ? CrossEntropyOfRow(buffers, team, row) : ElementLossesOfRow(team, row);
    if (!kLayer.losses || !team.speaks_for_row()) return;
    const float loss = Scaled(sum, row.factor);
    total += loss;
    if (!kRows.adds_up) buffers.As<float>(kLayer.losses)[team.row()] = loss;
  });
  if constexpr (kRows.adds_up) {
    if (kTeamsInBlock > 1) {
      BeginReduction<0>(total, Add{});
      __syncthreads();
      Report<0>(buffers[kLayer.losses], Add{});
    } else if (Thread() == 0) {
      buffers.As<float>(kLayer.losses)[Block()] = total;
    }
  }
}

}  // namespace jaxdense::cuda
