// What both passes of a row norm need: a row's statistics, and what follows from them.
#pragma once

#include "fused/rows/columns.h"
#include "fused/rows/scaling.h"
#include "math/dropout.h"
#include "math/norm.h"

namespace jaxdense::cuda {

// Adds to a row's sum of a * b and, in a LayerNorm, to that of a.
template <class At>
JAXDENSE_FORMULA void AddTerms(float* sums, At at, const Vector& a, const Vector& b) {
  JAXDENSE_FOR_VECTOR(i) {
    if (!at(i)) continue;
    sums[0] += a[i] * b[i];
    if (kCentres) sums[kCentres] += a[i];
  }
}

// From those sums, for the gradient of the normalized row and that row.
JAXDENSE_FORMULA RowCorrection<float> CorrectionFrom(const float* sums) {
  return {kCentres ? sums[kCentres] / kColumns : 0, sums[0] / kColumns};
}

class RowNorm : public Scaling {
 public:
  JAXDENSE_FORMULA RowNorm(const Buffers& buffers, const Team& team)
      : bias(buffers, team, kLayer.bias),
        norm_w(buffers, team, kLayer.norm_w),
        norm_b(buffers, team, kLayer.norm_b),
        statistics_(buffers.As<float>(kRows.statistics)),
        dropout_({buffers.AsBuffer(kLayer.seed), buffers.AsBuffer(kRows.first_row), kLayer.stream,
                  kLayer.dropout},
                 0) {}

  // Measures each row and calls use(correction), or does only one of the two if there are two
  // launches. x(at) gives the current row, with the bias. In a backward pass, g(at) gives the
  // gradient of the normalized row.
  template <bool kIsBackward, class Row, class Gradient, class Use>
  JAXDENSE_FORMULA void ForRows(Team& team, const Row& x, const Gradient& g, const Use& use) {
    // Only an activation makes g wait for the row's statistics. Without one, a single pass finds
    // the correction too, which saves the team a wait.
    constexpr bool kHasBoth = kIsBackward && kLayer.activation == Activation::kIdentity;
    // The squared gaps from the pivot, and the gaps. The same two for g follow.
    using Sums = float[kEach << kHasBoth];
    const auto add_up = [&](Sums& sums) {
      for (float& sum : sums) sum = 0;
      team.Pass([&](auto at) {
        Vector gaps = x(at);
        JAXDENSE_FOR_VECTOR(i) gaps[i] -= pivot_;
        AddTerms(sums, at, gaps, gaps);
        if constexpr (kHasBoth) AddTerms(sums + kEach, at, g(at), gaps);
      });
    };
    const auto conclude = [&](Sums& sums) -> RowCorrection<float> {
      const float offset = Settle(sums);
      if constexpr (kHasBoth) {
        float* const of_g = sums + kEach;
        of_g[0] = (of_g[0] - (kCentres ? of_g[kCentres] * offset : 0)) * inverse;
        return CorrectionFrom(of_g);
      } else if constexpr (kIsBackward) {
        float of_g[kEach] = {};
        team.Pass([&](auto at) { AddTerms(of_g, at, g(at), Normalized(x(at))); });
        static_assert(!kIsBackward || !kHasMail);  // they would wait for the mail in each row
        team.Reduce(of_g);
        return CorrectionFrom(of_g);
      }
      return {};
    };
    // From the sums about a pivot of 0. That costs at most one bit if the mean lies within a
    // deviation of it. Any other row is measured again, from the mean just found.
    const auto measure = [&](Sums& sums, const auto& then) {
      const float mean = sums[kCentres] / kColumns;
      const bool is_near = 2 * sums[kCentres] * mean <= sums[0] && sums[0] < kInfinity<float>;
      if (kCentres && __builtin_expect(Team::AnyInWarp(!is_near), false)) {
        if (!is_near) pivot_ = mean;
        add_up(sums), team.AddUpAgain(sums);
        // With its own copy of the rest here, the usual row's needs no pivot.
        if constexpr (kIsPlain) return then(conclude(sums));
      }
      then(conclude(sums));
    };
    const auto begin = [&] { key_ = dropout_.Row(team.row()), pivot_ = 0; };
    if constexpr (kHasMail) {
      team.ForRowsByMail<sizeof(Sums) / 4>([&](Sums& sums) { begin(), add_up(sums); },
                                           [&](Sums& sums) { begin(), measure(sums, use); });
    } else {
      team.ForRows([&] {
        begin();
        if (kRows.is_measured) return use(Recall(team));
        Sums sums;
        add_up(sums), team.Reduce(sums);
        measure(sums, [&](RowCorrection<float> correction) {
          if (!kRows.statistics) return use(correction);
          if (team.speaks_for_row())
            ForStatistics(team, correction, [](float own, float& kept) { kept = own; });
        });
      });
    }
  }

  template <class At>
  JAXDENSE_FORMULA Vector Affine(const Vector& normalized, At at) const {
    return norm_b.Plus(norm_w.Times(normalized, at), at);
  }

  template <class At>
  JAXDENSE_FORMULA Vector Dropped(Vector x, At at) const {
    if (!kLayer.seed) return x;
    JAXDENSE_FOR_VECTOR(i)
    x[i] = dropout_.Keeps(key_, Strip::Begin() + at.column + i) ? x[i] * dropout_.scale() : 0;
    return x;
  }

  const ColumnOperand bias, norm_w, norm_b;

 private:
  static constexpr int kEach = 1 + kCentres, kStatistics = 5;
  static constexpr bool kIsPlain = kLayer.activation == Activation::kIdentity && !kLayer.seed;

  // Sets what Normalized needs, and returns the mean's offset from the pivot.
  JAXDENSE_FORMULA float Settle(const float* sums) {
    const float offset = kCentres ? sums[kCentres] / kColumns : 0;
    const float squares = kCentres ? sums[0] - sums[kCentres] * offset : sums[0];
    inverse = InverseDeviation(Abs(squares) / kColumns, kLayer.eps);
    centre = pivot_ == 0 ? 0 : pivot_ + offset;
    rest = (pivot_ - centre + offset) * inverse;
    return offset;
  }

  // Calls visit(own, kept) for each number that the first of two launches keeps of a row.
  template <class Visit>
  JAXDENSE_FORMULA void ForStatistics(const Team& team, RowCorrection<float>& correction,
                                      const Visit& visit) {
    float* const kept = statistics_ + int64_t{team.row()} * kStatistics;
    float* const own[] = {&inverse, &correction.mean_g_normalized, &centre, &rest,
                          &correction.mean_g};
    JAXDENSE_FOR(i, kCentres ? kStatistics : 2) visit(*own[i], kept[i]);
  }

  JAXDENSE_FORMULA RowCorrection<float> Recall(const Team& team) {
    RowCorrection<float> correction{};
    if (team.has_row()) ForStatistics(team, correction, [](float& own, float kept) { own = kept; });
    return correction;
  }

  float* const statistics_;
  const Dropout<float> dropout_;
  Dropout<float>::RowKey key_{};
  float pivot_ = 0;
};

// Calls body(team, norm, number) at each of the team's runs.
template <class Body>
JAXDENSE_FORMULA void ForNormRuns(const Buffers& buffers, const Body& body) {
  SharedColumns columns(buffers);
  Team team(buffers);
  team.ForRuns([&](int run) {
    columns.Share();
    RowNorm norm(buffers, team);
    body(team, norm, run);
  });
}

}  // namespace jaxdense::cuda
