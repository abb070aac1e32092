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

  // Calls measure() and then use(correction) at each row, or only one of them if there are two
  // launches. The first returns the row's correction.
  template <class Measuring, class Use>
  JAXDENSE_FORMULA void ForRows(Team& team, const Measuring& measure, const Use& use) {
    team.ForRows([&] {
      key_ = dropout_.Row(team.row());
      RowCorrection<float> correction;
      const auto for_statistics = [&](const auto& visit) {
        float* const kept = statistics_ + int64_t{team.row()} * kStatistics;
        float* const own[] = {&inverse, &correction.mean_g_normalized, &pivot_, &offset_,
                              &correction.mean_g};
        JAXDENSE_FOR(i, kCentres ? kStatistics : 2) visit(*own[i], kept[i]);
      };
      if constexpr (kRows.is_measured) {
        correction = {};
        if (team.has_row()) for_statistics([](float& own, float kept) { own = kept; });
        use(correction);
      } else {
        correction = measure();
        if (!kRows.statistics) return use(correction);
        if (team.speaks_for_row()) for_statistics([](float own, float& kept) { kept = own; });
      }
    });
  }

  // x(at) gives the current row, with the bias. With kCorrects, g(at) gives the gradient of the
  // normalized row, and the same pass finds its correction, which saves the team a wait.
  template <bool kCorrects, class Row, class Gradient>
  JAXDENSE_FORMULA RowCorrection<float> Measure(Team& team, const Row& x, const Gradient& g) {
    constexpr int kEach = 1 + kCentres;
    // The squared gaps from the pivot, and the gaps. The same two for g follow.
    float sums[kEach << kCorrects];
    float* const of_g = sums + kEach * kCorrects;
    // A pivot of 0 costs at most one bit if the mean lies within a deviation of it. Any other row
    // is measured again, from the mean just found.
    pivot_ = 0;
#pragma unroll 1
    for (int attempt = 0; attempt < kEach; ++attempt) {
      for (float& sum : sums) sum = 0;
      team.Pass([&](auto at) {
        Vector gaps = x(at);
        JAXDENSE_FOR_VECTOR(i) gaps[i] -= pivot_;
        AddTerms(sums, at, gaps, gaps);
        if constexpr (kCorrects) AddTerms(of_g, at, g(at), gaps);
      });
      team.Reduce(sums);
      if (!kCentres) break;
      offset_ = sums[kCentres] / kColumns;
      const bool is_near = 2 * sums[kCentres] * offset_ <= sums[0] && sums[0] < kInfinity<float>;
      if (attempt == 1 || !Team::AnyInStep(!is_near)) break;
      if (!is_near) pivot_ = offset_;
    }
    if (kCentres) sums[0] -= sums[kCentres] * offset_;
    inverse = InverseDeviation(Abs(sums[0]) / kColumns, kLayer.eps);
    if (!kCorrects) return {};
    of_g[0] = (of_g[0] - (kCentres ? of_g[kCentres] * offset_ : 0)) * inverse;
    return CorrectionFrom(of_g);
  }

  template <class Row>
  JAXDENSE_FORMULA RowCorrection<float> Measure(Team& team, const Row& x) {
    return Measure<false>(team, x, nullptr);
  }

  JAXDENSE_FORMULA Vector Normalized(Vector x) const {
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
    JAXDENSE_FOR_VECTOR(i) x[i] = dropout_.Keeps(key_, at.column + i) ? x[i] * dropout_.scale() : 0;
    return x;
  }

  const ColumnOperand bias, norm_w, norm_b;
  float inverse = 1;  // of the row's deviation

 private:
  static constexpr int kStatistics = 5;

  float* const statistics_;
  const Dropout<float> dropout_;
  Dropout<float>::RowKey key_{};
  // The row's mean is their sum, whose rounding the norm would magnify if the row is almost
  // constant.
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
