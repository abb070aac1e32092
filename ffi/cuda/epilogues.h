// What can become of a finished quad of a product.
//
// An epilogue first fetches what it reads, so that a thread can wait for kAtOnce quads together.
#pragma once

#include "cuda/quad.h"
#include "math/optimizer.h"

namespace jaxdense::cuda {

// z = sums + bias, y = activation(z).
template <class Real>
struct ActivationEpilogue {
  static constexpr int kAtOnce = 1;

  View y, z, bias;
  int64_t stride;
  ActivationOptions activation;

  JAXDENSE_FORMULA void Prefetch(int64_t, int64_t) const {}

  JAXDENSE_FORMULA Quad<Real> Fetch(int64_t, Place place) const {
    return LoadOr<Real>(bias, place, 0);
  }

  JAXDENSE_FORMULA void Apply(int64_t row, Place place, Quad<Real> sums,
                              const Quad<Real>& offsets) const {
    JAXDENSE_FOR_QUAD(i) sums[i] += offsets[i];
    if (z) Store(z + row * stride, place, sums);
    Store(y + row * stride, place, Activated(activation, sums));
  }
};

// The quad is a gradient, with which a parameter and its moments take their step.
template <class Real>
struct OptimizerEpilogue {
  static constexpr int kAtOnce = 16 / sizeof(Real);

  struct Kept {
    Quad<Real> w, first, second;
  };

  OptimizerStep<Real> step;
  bool skipped;
  Real *w, *moments;
  int64_t pitch, stride;  // from the first moment to the second, and from row to row

  JAXDENSE_FORMULA OptimizerEpilogue(const OptimizerOptions& options, int64_t group, bool decayed,
                                     const Buffer& w, const Buffer& moments, int64_t stride)
      : step(options, group, decayed),
        skipped(IsSkipped(options, group)),
        w(w[group].as<Real>()),
        moments(moments[group].as<Real>()),
        pitch(moments.size / 2),
        stride(stride) {}

  JAXDENSE_FORMULA void Prefetch(int64_t row, int64_t column) const {
    PrefetchLine(w + row * stride + column);
    for (int i = 0; i < step.moments(); ++i)
      PrefetchLine(moments + i * pitch + row * stride + column);
  }

  JAXDENSE_FORMULA Kept Fetch(int64_t row, Place place) const {
    place.first += row * stride;
    Kept kept{Load<Real>(ViewOf(w), place)};
    if (step.moments() > 0) kept.first = Load<Real>(ViewOf(moments), place);
    if (step.moments() > 1) kept.second = Load<Real>(ViewOf(moments + pitch), place);
    return kept;
  }

  JAXDENSE_FORMULA void Apply(int64_t row, Place place, const Quad<Real>& gradient,
                              Kept kept) const {
    if (skipped) return;
    place.first += row * stride;
    JAXDENSE_FOR_QUAD(i) step.Apply(gradient[i], kept.w[i], kept.first[i], kept.second[i]);
    Store(ViewOf(w), place, kept.w);
    if (step.moments() > 0) Store(ViewOf(moments), place, kept.first);
    if (step.moments() > 1) Store(ViewOf(moments + pitch), place, kept.second);
  }
};

}  // namespace jaxdense::cuda
