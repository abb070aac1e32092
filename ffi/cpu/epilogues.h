// What can become of a finished tile of a product.
#pragma once

#include "math/activation.h"
#include "math/optimizer.h"

namespace jaxdense::JAXDENSE_TARGET {

// z = sums + bias, y = activation(z).
template <class Real>
struct ActivationEpilogue {
  View y, z;
  int64_t stride;
  const Real* bias;
  ActivationOptions activation;

  JAXDENSE_INLINE void PrefetchC(Range, Range) const {}

  void Finish(Range rows, Range columns, const Real* sums, int64_t sums_stride) const {
    const ActivationEpilogue self = *this;
    const Real slope = activation.negative_slope;
    WithActivation(activation.kind, [&](auto kind) JAXDENSE_INLINE_LAMBDA {
      for (int64_t row = rows.begin; row < rows.end; ++row, sums += sums_stride) {
        ForVectors<Real>(columns, [&](int64_t column, auto count) JAXDENSE_INLINE_LAMBDA {
          Vec<Real> value = Load(sums + (column - columns.begin));
          if (self.bias) value += Load(self.bias + column, count);
          if (self.z) Store(self.z, row * self.stride + column, value, count);
          Store(self.y, row * self.stride + column, Activate(kind, value, slope), count);
        });
      }
    });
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
    const Stepper self = *this;  // a copy, which the stores below cannot be taken to change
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

  JAXDENSE_INLINE void PrefetchC(Range rows, Range columns) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t first = row * stride + columns.begin;
      Prefetch(ViewOf(stepper.w + first), columns.size());
      for (int i = 0; i < stepper.step.moments(); ++i) {
        Prefetch(ViewOf(stepper.moments + i * stepper.size + first), columns.size());
      }
    }
  }

  void Finish(Range rows, Range columns, const Real* sums, int64_t sums_stride) const {
    for (int64_t row = rows.begin; row < rows.end; ++row, sums += sums_stride) {
      stepper.Apply({row * stride + columns.begin, row * stride + columns.end}, sums);
    }
  }
};

}  // namespace jaxdense::JAXDENSE_TARGET
