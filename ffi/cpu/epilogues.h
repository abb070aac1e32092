// What can become of a finished tile of a product.
#pragma once

#include "cpu/activate.h"
#include "cpu/tile.h"
#include "math/optimizer.h"

namespace jaxdense::JAXDENSE_TARGET {

// z = sums + bias, y = activation(z).
template <class Real>
struct ActivationEpilogue {
  View y, z;
  int64_t stride;
  const Real* bias;
  ActivationOptions activation;

  JAXDENSE_INLINE void PrefetchC(Range rows, Range columns, Prefetcher& prefetcher) const {
    prefetcher.Add({y, stride, rows, columns});
    if (z) prefetcher.Add({z, stride, rows, columns});
  }

  // Tiles store their sums where the result belongs, if its type allows.
  JAXDENSE_INLINE Sums<Real> HomeOf(int64_t row, int64_t column) const {
    const View home = z ? z : y;
    if (home.dtype != kTypeOf<Real>) return {};
    return {home.as<Real>() + row * stride + column, stride};
  }

  void Finish(Range rows, Range columns, Real* sums, int64_t sums_stride) const {
    const bool activates = activation.kind != Activation::kIdentity;
    const Real* const own_bias = bias ? bias + columns.begin : nullptr;
    for (int64_t row = rows.begin; row < rows.end; ++row, sums += sums_stride) {
      const int64_t offset = row * stride + columns.begin;
      View linear = (z || activates ? z : y) + offset;
      if (linear.data == sums) linear = {};
      if (own_bias || linear) {
        ForVectors<Real>({0, columns.size()}, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
          Vec<Real> value = Load(sums + j);
          if (own_bias) Store(sums + j, value += Load(own_bias + j, count));
          if (linear) Store(linear, j, value, count);
        });
      }
      if (activates || z) ActivateRun<Real>(activation, columns.size(), ViewOf(sums), y + offset);
    }
  }
};

// One parameter and its moments, which take a step with gradients from anywhere.
template <class Real>
struct Stepper {
  OptimizerStep<Real> step;
  Real *w, *moments;
  int64_t pitch;  // from one moment to the next

  // `gradient` holds the elements of `span`. Those that lie `ahead` of them come next.
  JAXDENSE_INLINE void Apply(Range span, const Real* gradient, int64_t ahead) const {
    if (step.IsPlainAdam()) {
      Apply<true>(span, gradient, ahead);
    } else {
      Apply<false>(span, gradient, ahead);
    }
    if (!step.has_ema()) return;
    Real* const average = moments + step.moments() * pitch;
    ForVectors<Real>(span, [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
      __builtin_prefetch(average + i + ahead);
      Store(average + i, step.Averaged(Load(average + i, count), Load(w + i, count)), count);
    });
  }

 private:
  template <bool kPlainAdam>
  JAXDENSE_INLINE void Apply(Range span, const Real* gradient, int64_t ahead) const {
    const Stepper self = *this;  // a copy, which the stores below cannot be taken to change
    const int kept = kPlainAdam ? 2 : self.step.moments();
    ForVectors<Real>(span, [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
      __builtin_prefetch(self.w + i + ahead);
      for (int j = 0; j < kept; ++j) __builtin_prefetch(self.moments + j * self.pitch + i + ahead);
      Vec<Real> w = Load(self.w + i, count), first{}, second{};
      if (kept > 0) first = Load(self.moments + i, count);
      if (kept > 1) second = Load(self.moments + self.pitch + i, count);
      self.step.template Apply<kPlainAdam>(Load(gradient + (i - span.begin), count), w, first,
                                           second);
      Store(self.w + i, w, count);
      if (kept > 0) Store(self.moments + i, first, count);
      if (kept > 1) Store(self.moments + self.pitch + i, second, count);
    });
  }
};

// The sums are the gradient of a weight matrix.
template <class Real>
struct OptimizerEpilogue {
  Stepper<Real> stepper;
  int64_t stride;

  JAXDENSE_INLINE void PrefetchC(Range rows, Range columns, Prefetcher& prefetcher) const {
    prefetcher.Add({ViewOf(stepper.w), stride, rows, columns});
    for (int i = 0; i < stepper.step.moments(); ++i) {
      prefetcher.Add({ViewOf(stepper.moments + i * stepper.pitch), stride, rows, columns});
    }
  }

  JAXDENSE_INLINE Sums<Real> HomeOf(int64_t, int64_t) const { return {}; }

  void Finish(Range rows, Range columns, const Real* sums, int64_t sums_stride) const {
    for (int64_t row = rows.begin; row < rows.end; ++row, sums += sums_stride) {
      stepper.Apply({row * stride + columns.begin, row * stride + columns.end}, sums, stride);
    }
  }
};

}  // namespace jaxdense::JAXDENSE_TARGET
