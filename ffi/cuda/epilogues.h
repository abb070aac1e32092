// What can become of a finished quad of a product.
#pragma once

#include "cuda/quad.h"
#include "math/optimizer.h"

namespace jaxdense::cuda {

// z = sums + bias, y = activation(z).
template <class Real>
struct ActivationEpilogue {
  View y, z, bias;
  int64_t stride;
  ActivationOptions activation;

  JAXDENSE_FORMULA void Prefetch(int64_t, int64_t) const {}

  JAXDENSE_FORMULA void operator()(int64_t row, Place place, Quad<Real> sums) const {
    const Quad<Real> offsets = LoadOr<Real>(bias, place, 0);
    JAXDENSE_FOR_QUAD(i) sums[i] += offsets[i];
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
  int64_t size, stride;

  JAXDENSE_FORMULA OptimizerEpilogue(const OptimizerOptions& options, int64_t group, bool decayed,
                                     const Buffer& w, const Buffer& moments, int64_t stride)
      : step(options, group, decayed),
        skipped(IsSkipped(options, group)),
        w(w[group].as<Real>()),
        moments(moments[group].as<Real>()),
        size(w.size),
        stride(stride) {}

  JAXDENSE_FORMULA void Prefetch(int64_t row, int64_t column) const {
    PrefetchLine(w + row * stride + column);
    for (int i = 0; i < step.moments(); ++i)
      PrefetchLine(moments + i * size + row * stride + column);
  }

  JAXDENSE_FORMULA void operator()(int64_t row, Place place, const Quad<Real>& gradient) const {
    if (skipped) return;
    place.first += row * stride;
    Quad<Real> value = Load<Real>(ViewOf(w), place), first{}, second{};
    if (step.moments() > 0) first = Load<Real>(ViewOf(moments), place);
    if (step.moments() > 1) second = Load<Real>(ViewOf(moments + size), place);
    JAXDENSE_FOR_QUAD(i) step.Apply(gradient[i], value[i], first[i], second[i]);
    Store(ViewOf(w), place, value);
    if (step.moments() > 0) Store(ViewOf(moments), place, first);
    if (step.moments() > 1) Store(ViewOf(moments + size), place, second);
  }
};

}  // namespace jaxdense::cuda
