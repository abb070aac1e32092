// The op `normalize_backward` with a row norm: from x, dy and any dpre_norm to dx and dresidual,
// and to parts of the per-column gradients.
#pragma once

#include "fused/rows/norm.h"

namespace jaxdense::cuda {

// A sum over rows, for a result [parts, columns] that may be absent. Members hold their columns'
// sums in registers, and each block gives one part. Failing that, each team adds to its own part.
class ColumnSums {
 public:
  JAXDENSE_FORMULA ColumnSums(const Buffers& buffers, Slot parts) : is_wanted_(parts) {
    if (!is_wanted_) return;
    const int part = Team::Index() / (kRows.holds_columns ? kTeamsInBlock : 1);
    part_ = buffers.As<float>(parts) + int64_t{part} * kColumns;
    if (!kRows.holds_columns) Team::ForColumns([&](auto at) { StoreColumns(part_, at, {}); });
  }

  template <class At>
  JAXDENSE_FORMULA void Add(At at, Vector terms) {
    if (!is_wanted_) return;
    const Vector before = kRows.holds_columns ? held_[at.slot] : LoadColumns(part_, at);
    JAXDENSE_FOR_VECTOR(i) terms[i] += before[i];
    if (kRows.holds_columns) {
      held_[at.slot] = terms;
    } else {
      StoreColumns(part_, at, terms);
    }
  }

  JAXDENSE_FORMULA void Finish() const {
    if (!is_wanted_ || !kRows.holds_columns) return;
    if (kTeamsInBlock == 1) return StoreHeld(part_);
    __syncthreads();  // the teams' sums take the place of their rows
    StoreHeld(Shared(0) + Thread() / kRows.team * kColumns);
    __syncthreads();
    for (int column = Thread(); column < kColumns; column += kThreads) {
      float total = 0;
      JAXDENSE_FOR(team, kTeamsInBlock) total += Shared(0)[team * kColumns + column];
      part_[column] = total;
    }
  }

 private:
  JAXDENSE_FORMULA void StoreHeld(float* array) const {
    Team::ForColumns([&](auto at) { StoreColumns(array, at, held_[at.slot]); });
  }

  bool is_wanted_;
  float* part_ = nullptr;
  Vector held_[kRows.holds_columns ? kSlots : 1] = {};
};

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  Team team(buffers);
  RowNorm norm(buffers);
  ColumnSums dbias(buffers, kLayer.dbias), dnorm_w(buffers, kLayer.dnorm_w),
      dnorm_b(buffers, kLayer.dnorm_b);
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
  team.ForRows([&] {
    constexpr bool kCentres = kLayer.norm == Norm::kLayer;
    norm.Measure(team, x);
    float sums[1 + kCentres] = {};  // of g * normalized, and of g
    team.Pass([&](auto at) {
      const Vector normalized = norm.Normalized(x(at));
      Vector g = before_activation(at, normalized), product;
      JAXDENSE_FOR_VECTOR(i) product[i] = g[i] * normalized[i];
      dnorm_b.Add(at, g), dnorm_w.Add(at, product);
      g = norm.norm_w.Times(g, at);
      JAXDENSE_FOR_VECTOR(i) {
        sums[0] += at(i) ? g[i] * normalized[i] : 0;
        if (kCentres) sums[kCentres] += at(i) ? g[i] : 0;
      }
    });
    team.Reduce(sums);
    const RowCorrection<float> correction{kCentres ? sums[kCentres] / kColumns : 0,
                                          sums[0] / kColumns};
    team.Pass([&](auto at) {
      const Vector normalized = norm.Normalized(x(at));
      Vector g = norm.norm_w.Times(before_activation(at, normalized), at);
      JAXDENSE_FOR_VECTOR(i) g[i] = correction.Apply(g[i], normalized[i], norm.inverse);
      dbias.Add(at, g);
      if constexpr (kRows.inputs[2]) {
        const Vector direct = team.Get<2>(at);
        JAXDENSE_FOR_VECTOR(i) g[i] += direct[i];
      }
      team.Set<0>(at, g), team.Set<1>(at, g);
    });
  });
  dbias.Finish(), dnorm_w.Finish(), dnorm_b.Finish();
}

}  // namespace jaxdense::cuda
