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

  JAXDENSE_INLINE void PrefetchC(Range, Range, Hints&) const {}

  void Finish(Range rows, Range columns, Real* sums, int64_t sums_stride) const {
    const bool activates = activation.kind != Activation::kIdentity;
    const Real* const own_bias = bias ? bias + columns.begin : nullptr;
    for (int64_t row = rows.begin; row < rows.end; ++row, sums += sums_stride) {
      const int64_t offset = row * stride + columns.begin;
      const View linear = activates ? z + offset : y + offset;
      if (own_bias || linear) {
        ForVectors<Real>({0, columns.size()}, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
          Vec<Real> value = Load(sums + j);
          if (own_bias) Store(sums + j, value += Load(own_bias + j, count));
          if (linear) Store(linear, j, value, count);
        });
      }
      if (activates || z)
        ActivateRun<Real>(activation, columns.size(), ViewOf(sums), (activates ? y : z) + offset);
    }
  }
};

// One parameter and its moments, which take a step with gradients from anywhere.
template <class Real>
struct Stepper {
  OptimizerStep<Real> step;
  Real *w, *moments;
  int64_t size;

  // `gradient` holds the elements of `span`.
  JAXDENSE_INLINE void Apply(Range span, const Real* gradient) const {
    if (step.IsPlainAdam()) {
      Apply<true>(span, gradient);
    } else {
      Apply<false>(span, gradient);
    }
  }

 private:
  // The usual case gets a loop without branches.
  template <bool kPlainAdam>
  JAXDENSE_INLINE void Apply(Range span, const Real* gradient) const {
    const Stepper self = *this;  // a copy, which the stores below cannot be taken to change
    if (kPlainAdam && !self.step.IsPlainAdam()) __builtin_unreachable();
    const int kept = self.step.moments();
    ForVectors<Real>(span, [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
      Vec<Real> w = Load(self.w + i, count), first{}, second{};
      if (kept > 0) first = Load(self.moments + i, count);
      if (kept > 1) second = Load(self.moments + self.size + i, count);
      self.step.Apply(Load(gradient + (i - span.begin), count), w, first, second);
      Store(self.w + i, w, count);
      if (kept > 0) Store(self.moments + i, first, count);
      if (kept > 1) Store(self.moments + self.size + i, second, count);
    });
  }
};

// The sums are the gradient of a weight matrix.
template <class Real>
struct OptimizerEpilogue {
  Stepper<Real> stepper;
  int64_t stride;

  JAXDENSE_INLINE void PrefetchC(Range rows, Range columns, Hints& hints) const {
    const auto list = [&](const Real* array) JAXDENSE_INLINE_LAMBDA {
      const Real* first = array + rows.begin * stride + columns.begin;
#pragma GCC unroll 6
      for (int row = 0; row < kTileRows; ++row, first += stride) {
        for (int i = 0; i < kTileColumns<Real>; i += kCacheLine / sizeof(Real))
          *hints++ = first + i;
      }
    };
    list(stepper.w);
    if (stepper.step.moments() > 0) list(stepper.moments);
    if (stepper.step.moments() > 1) list(stepper.moments + stepper.size);
  }

  void Finish(Range rows, Range columns, const Real* sums, int64_t sums_stride) const {
    for (int64_t row = rows.begin; row < rows.end; ++row, sums += sums_stride) {
      stepper.Apply({row * stride + columns.begin, row * stride + columns.end}, sums);
    }
  }
};

}  // namespace jaxdense::JAXDENSE_TARGET
