// What can become of the finished quads of a product.
//
// An epilogue takes one quad, or a thread's quads of a tile:
//   void Apply(row, place, quad) const;
//   void ApplyToRows(rows, place, quad_of) const;  // quad_of(i) belongs to rows.At(i)
#pragma once

#include "cuda/quad.h"
#include "math/optimizer.h"

namespace jaxdense::cuda {

// The first `count` of kMost rows that lie kApart.
template <int kMostRows, int kApart>
struct SpacedRows {
  static constexpr int kMost = kMostRows;
  int64_t first;
  int count;

  JAXDENSE_FORMULA int64_t At(int i) const { return first + i * kApart; }
};

// z = sums + bias, y = activation(z).
template <class Real>
struct ActivationEpilogue {
  View y, z, bias;
  int64_t stride;
  ActivationOptions activation;

  JAXDENSE_FORMULA void Prefetch(int64_t, int64_t) const {}

  JAXDENSE_FORMULA void Apply(int64_t row, Place place, const Quad<Real>& sums) const {
    Apply(row, place, sums, LoadOr<Real>(bias, place, 0));
  }

  template <class Rows, class QuadOf>
  JAXDENSE_FORMULA void ApplyToRows(Rows rows, Place place, const QuadOf& quad_of) const {
    const Quad<Real> offsets = LoadOr<Real>(bias, place, 0);
    const bool rectifies = activation.kind == Activation::kRelu;
    const View corner = y + place.first;
    // Testing types and options for every quad would take as long as a shallow product.
    if (!z && (rectifies || activation.kind == Activation::kIdentity) && stride % 4 == 0 &&
        IsWhole<Real>(corner, place.count)) {
#pragma unroll
      for (int i = 0; i < Rows::kMost; ++i) {
        Quad<Real> sums = quad_of(i);
        sums.Merge(offsets);
        JAXDENSE_FOR_QUAD(j) {
          if (rectifies) sums[j] = Activate(ActivationTag<Activation::kRelu>{}, sums[j], Real(0));
        }
        if (i < rows.count) StoreWhole(corner + rows.At(i) * stride, sums);
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < rows.count; ++i) Apply(rows.At(i), place, quad_of(i), offsets);
  }

 private:
  JAXDENSE_FORMULA void Apply(int64_t row, Place place, Quad<Real> sums,
                              const Quad<Real>& offsets) const {
    sums.Merge(offsets);
    if (z) Store(z + row * stride, place, sums);
    Store(y + row * stride, place, Activated(activation, sums));
  }
};

// The quad is a gradient, with which a parameter and its moments take their step.
template <class Real>
struct OptimizerEpilogue {
  OptimizerStep<Real> step;
  bool skipped;
  Real *w, *moments;
  int64_t pitch, stride;  // from one moment to the next, and from row to row

  JAXDENSE_FORMULA OptimizerEpilogue(const OptimizerOptions& options, int64_t group, bool decayed,
                                     const Buffer& w, const Buffer& moments, int64_t stride)
      : step(options, group, decayed),
        skipped(IsSkipped(options, group)),
        w(w[group].as<Real>()),
        moments(moments[group].as<Real>()),
        pitch(MomentGap(moments, options)),
        stride(stride) {}

  JAXDENSE_FORMULA void Prefetch(int64_t row, int64_t column) const {
    PrefetchLine(w + row * stride + column);
    for (int i = 0; i < step.moments(); ++i)
      PrefetchLine(moments + i * pitch + row * stride + column);
  }

  JAXDENSE_FORMULA void Apply(int64_t row, Place place, const Quad<Real>& gradient) const {
    ApplyInBatches<false, 1>(SpacedRows<1, 1>{row, 1}, place, [&](int) { return gradient; });
  }

  template <class Rows, class QuadOf>
  JAXDENSE_FORMULA void ApplyToRows(Rows rows, Place place, const QuadOf& quad_of) const {
    const bool is_usual = step.IsPlainAdam() && !step.has_ema() && place.count == 4 &&
                          (stride | pitch) % 4 == 0 && IsAligned(w, 16) && IsAligned(moments, 16);
    if (is_usual) return ApplyInBatches<true, 16 / sizeof(Real)>(rows, place, quad_of);
    ApplyInBatches<false, 2>(rows, place, quad_of);
  }

 private:
  // A thread waits for kAtOnce rows' weights and moments together. The usual case has no branches.
  template <bool kUsual, int kAtOnce, class Rows, class QuadOf>
  JAXDENSE_FORMULA void ApplyInBatches(Rows rows, Place place, const QuadOf& quad_of) const {
    if (skipped) return;
    const int kept = kUsual ? 2 : step.moments();
    Real* const arrays[] = {w, moments, moments + pitch};
#pragma unroll 1
    for (int top = 0; top < rows.count; top += kAtOnce) {
      Quad<Real> quads[kAtOnce][3] = {};
#pragma unroll
      for (int i = 0; i < 3 * kAtOnce; ++i) {
        if (i % 3 > kept || top + i / 3 >= rows.count) continue;
        const View row = ViewOf(arrays[i % 3] + rows.At(top + i / 3) * stride);
        quads[i / 3][i % 3] = kUsual ? LoadWhole<Real>(row + place.first) : Load<Real>(row, place);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (top + i >= rows.count) break;
        const Quad<Real> gradient = quad_of(top + i);
        auto& [weight, first, second] = quads[i];
        JAXDENSE_FOR_QUAD(j)
          step.template Apply<kUsual>(gradient[j], weight[j], first[j], second[j]);
#pragma unroll
        for (int j = 0; j < 3; ++j) {
          if (j > kept) break;
          const View row = ViewOf(arrays[j] + rows.At(top + i) * stride);
          kUsual ? StoreWhole(row + place.first, quads[i][j]) : Store(row, place, quads[i][j]);
        }
        if (kUsual || !step.has_ema()) continue;
        const View row = ViewOf(moments + kept * pitch + rows.At(top + i) * stride);
        Quad<Real> average = Load<Real>(row, place);
        JAXDENSE_FOR_QUAD(j) average[j] = step.Averaged(average[j], weight[j]);
        Store(row, place, average);
      }
    }
  }
};

}  // namespace jaxdense::cuda
