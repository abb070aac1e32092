// What both passes of a row norm need: a row's statistics, and what follows from them.
#pragma once

#include "fused/rows/columns.h"
#include "math/dropout.h"
#include "math/norm.h"

namespace jaxdense::cuda {

inline constexpr bool kCentres = kLayer.norm == Norm::kLayer;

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

class RowNorm {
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
    const auto measure = [&](Sums& sums) -> RowCorrection<float> {
      Measure(team, sums, add_up);
      if constexpr (kHasBoth) {
        float* const of_g = sums + kEach;
        of_g[0] = (of_g[0] - (kCentres ? of_g[kCentres] * offset_ : 0)) * inverse;
        return CorrectionFrom(of_g);
      } else if constexpr (kIsBackward) {
        float of_g[kEach] = {};
        team.Pass([&](auto at) { AddTerms(of_g, at, g(at), Normalized(x(at))); });
        static_assert(!kIsBackward || kStrips == 1);  // they would wait for the mail in each row
        team.Reduce(of_g);
        return CorrectionFrom(of_g);
      }
      return {};
    };
    const auto begin = [&] { key_ = dropout_.Row(team.row()), pivot_ = 0; };
    if constexpr (kStrips > 1) {
      team.ForRowsInStrips<sizeof(Sums) / 4>([&](Sums& sums) { begin(), add_up(sums); },
                                             [&](Sums& sums) { begin(), use(measure(sums)); });
    } else {
      team.ForRows([&] {
        begin();
        Sums sums;
        RowCorrection<float> correction = kRows.is_measured ? Recall(team) : measure(sums);
        if (kRows.is_measured || !kRows.statistics) return use(correction);
        if (team.speaks_for_row())
          ForStatistics(team, correction, [](float own, float& kept) { kept = own; });
      });
    }
  }

  JAXDENSE_FORMULA Vector Normalized(Vector x) const {
    // The norm would magnify what the mean's rounding has lost, if the row is almost constant.
    const float mean = pivot_ + offset_, lost = (pivot_ - mean + offset_) * inverse;
    JAXDENSE_FOR_VECTOR(i) x[i] = kCentres ? (x[i] - mean) * inverse - lost : x[i] * inverse;
    return x;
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
  float inverse = 1;  // of the row's deviation

 private:
  static constexpr int kEach = 1 + kCentres, kStatistics = 5;

  // A pivot of 0 costs at most one bit if the mean lies within a deviation of it. Any other row is
  // measured again, from the mean just found. In strips, the first `sums` are given.
  template <int kCount, class Sums>
  JAXDENSE_FORMULA void Measure(Team& team, float (&sums)[kCount], const Sums& add_up) {
#pragma unroll 1
    for (int attempt = 0; attempt < kEach; ++attempt) {
      if (kStrips == 1 || attempt) add_up(sums), team.AddUp(sums, attempt);
      if (!kCentres) break;
      offset_ = sums[kCentres] / kColumns;
      const bool is_near = 2 * sums[kCentres] * offset_ <= sums[0] && sums[0] < kInfinity<float>;
      if (attempt == 1 || !Team::AnyInStep(!is_near)) break;
      if (!is_near) pivot_ = offset_;
    }
    if (kCentres) sums[0] -= sums[kCentres] * offset_;
    inverse = InverseDeviation(Abs(sums[0]) / kColumns, kLayer.eps);
  }

  // Calls visit(own, kept) for each number that the first of two launches keeps of a row.
  template <class Visit>
  JAXDENSE_FORMULA void ForStatistics(const Team& team, RowCorrection<float>& correction,
                                      const Visit& visit) {
    float* const kept = statistics_ + int64_t{team.row()} * kStatistics;
    float* const own[] = {&inverse, &correction.mean_g_normalized, &pivot_, &offset_,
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
  // The row's mean is their sum.
  float pivot_ = 0, offset_ = 0;
};

// Calls body(team, norm, number) at each of the team's runs.
template <class Body>
JAXDENSE_FORMULA void ForNormRuns(const Buffers& buffers, const Body& body) {
  SharedColumns::Fetch(buffers);
  Team team(buffers);
  team.ForRuns([&](int run) {
    SharedColumns::Await();
    RowNorm norm(buffers, team);
    body(team, norm, run);
  });
}

}  // namespace jaxdense::cuda
