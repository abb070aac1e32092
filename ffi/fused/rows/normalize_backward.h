// The op `normalize_backward` with a row norm: from x, dy and any dpre_norm to dx and dresidual,
// and to parts of the per-column gradients.
#pragma once

#include "fused/rows/norm.h"

namespace jaxdense::cuda {

static_assert(kRows.holds_columns || !(kLayer.dbias || kLayer.dnorm_w || kLayer.dnorm_b));

// A sum over rows, for a result [parts, columns] that may be absent. Members hold their columns'
// sums in registers, and each block gives one part for each run.
class ColumnSums {
 public:
  JAXDENSE_FORMULA ColumnSums(const Buffers& buffers, int run, Slot parts) : is_wanted_(parts) {
    if (is_wanted_) part_ = buffers.As<float>(parts) + int64_t{run / kTeamsInBlock} * kColumns;
  }

  template <class At>
  JAXDENSE_FORMULA void Add(At at, const Vector& terms) {
    if (!is_wanted_) return;
    JAXDENSE_FOR_VECTOR(i) held_[at.slot][i] += terms[i];
  }

  // The teams' sums take the place of their rows, from where neighbours store neighbouring columns.
  JAXDENSE_FORMULA void Finish(const Team& own_team) const {
    if (!is_wanted_) return;
    constexpr int kInSlot = kRows.team * kWidth, kOfTeam = kSlots * kInSlot;
    static_assert(!kRows.holds_columns || 4 * kTeamsInBlock * kOfTeam <= kSpec.mail_at);
    float* const own = Shared(0) + Thread() / kRows.team * kOfTeam + Thread() % kRows.team * kWidth;
    __syncthreads();
    JAXDENSE_FOR(slot, kSlots) ColumnWords::Of(held_[slot]).Store(own + slot * kInSlot);
    __syncthreads();
    const int first = own_team.first_row() - Team::InBlock(), start = Team::StartOf(first);
    const int own_column = Block() % kRows.cluster * kInSlot + Thread() + start;
    JAXDENSE_FOR(step, CeilDiv(kOfTeam, kThreads)) {
      const int place = step * kThreads + int(Thread());
      if (place >= kOfTeam) break;
      // The row's first vectors lie behind its last, which only the steps at the ends notice.
      const bool may_wrap = kPutOff && (step * kThreads < kPutOff * kWidth ||
                                        (step + 1) * kThreads + kPutOff * kWidth > kOfTeam);
      const auto wrapped = [&](int i, int end) { return may_wrap ? (i + end) % end : i; };
      const int offset = step * kThreads + step / kWidth * (kRows.cluster - 1) * kInSlot;
      const int column = wrapped(own_column + offset, kOfTeam * kRows.cluster);
      const bool is_whole = (step + 1) * kThreads <= kWholeSlots * kInSlot;
      if (!is_whole && column >= kColumns) continue;
      float total = 0;
      JAXDENSE_FOR(team, kTeamsInBlock) {
        const int shift = start - Team::StartOf(first + team);
        total += Shared(0)[team * kOfTeam + wrapped(place + shift, kOfTeam)];
      }
      (is_whole ? (part_ + own_column)[offset] : part_[column]) = total;
    }
  }

 private:
  bool is_wanted_;
  float* part_ = nullptr;
  Vector held_[kSlots] = {};
};

JAXDENSE_FORMULA void DifferentiateRun(const Buffers& buffers, Team& team, int run) {
  RowNorm norm(buffers, team);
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
  const auto of_normalized = [&](auto at) {
    return norm.norm_w.Times(before_activation(at, norm.Normalized(x(at))), at);
  };
  const auto measure = [&] {
    // Only an activation makes that gradient wait for the row's statistics.
    if (kLayer.activation == Activation::kIdentity)
      return norm.Measure<true>(team, x, of_normalized);
    norm.Measure(team, x);
    float sums[1 + kCentres] = {};
    team.Pass([&](auto at) { AddTerms(sums, at, of_normalized(at), norm.Normalized(x(at))); });
    team.Reduce(sums);
    return CorrectionFrom(sums);
  };
  norm.ForRows(team, measure, [&](RowCorrection<float> correction) {
    team.LastPass([&](auto at) {
      const Vector normalized = norm.Normalized(x(at));
      Vector g = before_activation(at, normalized), product;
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
  dbias.Finish(team), dnorm_w.Finish(team), dnorm_b.Finish(team);
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  Team team(buffers);
  team.ForRuns([&](int run) { DifferentiateRun(buffers, team, run); });
}

}  // namespace jaxdense::cuda
