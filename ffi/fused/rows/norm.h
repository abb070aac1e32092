// What both passes of a row norm need: the per-column operands, and a row's statistics.
#pragma once

#include "fused/rows/team.h"
#include "math/dropout.h"
#include "math/norm.h"

namespace jaxdense::cuda {

using ColumnWords = Packed<DType::kF32, kWidth>;

// Whether a quad of columns follows every member's vector in that slot.
JAXDENSE_FORMULA bool EndsEarly(int slot) {
  return ((slot + 1) * kMembers + kPutOff) * kWidth + 4 <= kColumns;
}

// Where rows are not aligned, neither are a member's columns. It then picks them from the aligned
// quads around them, which takes the cache fewer turns than loading them one by one.
template <class At>
JAXDENSE_FORMULA Vector LoadColumns(const float* array, At at) {
  const float* const from = array + at.column;
  if (kIsAligned) return ColumnWords::Load(from).Widened();
  // A test that the compiler can settle leaves it free to start all slots' loads together.
  const bool is_inner = At::kIsWhole && EndsEarly(at.slot);
  if (!is_inner && (at.column < 0 || at.column + kWidth + 4 > kColumns))
    return ColumnWords::LoadSome(from, at).Widened();
  const uint32_t lead = reinterpret_cast<uint64_t>(from) / 4 % 4;
  auto around = Packed<DType::kF32, kWidth + 4>::Load(from - lead).Widened();
  JAXDENSE_FOR(i, kWidth + 1) around[i] = lead & 2 ? around[i + 2] : around[i];
  Vector own;
  JAXDENSE_FOR_VECTOR(i) own[i] = lead & 1 ? around[i + 1] : around[i];
  return own;
}

// An operand [columns], which may be absent.
class ColumnOperand {
 public:
  JAXDENSE_FORMULA ColumnOperand(const Buffers& buffers, const Team& team, Slot slot)
      : array_(buffers.As<float>(slot)), is_given_(slot) {
    if (!kRows.holds_columns || !is_given_) return;
    // Without a branch between them, the slots' loads are all on their way together.
    JAXDENSE_FOR(slot, kSlots) {
      const Stretch<true> at{slot, team.ColumnOf(slot)};
      if (kIsAligned) {
        if (at.column < kColumns) held_[slot] = LoadColumns(array_, at);
      } else if (EndsEarly(slot)) {
        held_[slot] = LoadColumns(array_, Stretch<false>{slot, at.column});
      } else {
        held_[slot] = ColumnWords::LoadSome(array_ + at.column, at).Widened();
      }
    }
  }

  template <class At>
  JAXDENSE_FORMULA Vector Plus(Vector x, At at) const {
    if (!is_given_) return x;
    const Vector own = Get(at);
    JAXDENSE_FOR_VECTOR(i) x[i] += own[i];
    return x;
  }

  template <class At>
  JAXDENSE_FORMULA Vector Times(Vector x, At at) const {
    if (!is_given_) return x;
    const Vector own = Get(at);
    JAXDENSE_FOR_VECTOR(i) x[i] *= own[i];
    return x;
  }

 private:
  template <class At>
  JAXDENSE_FORMULA Vector Get(At at) const {
    return kRows.holds_columns ? held_[at.slot] : LoadColumns(array_, at);
  }

  const float* array_;
  bool is_given_;
  Vector held_[kRows.holds_columns ? kSlots : 1];
};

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
    JAXDENSE_FOR_VECTOR(i) x[i] = (x[i] - pivot_ - offset_) * inverse;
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

}  // namespace jaxdense::cuda
