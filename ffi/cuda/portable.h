// CUDA's side of a kernel that is written once for both platforms; see math/portable.h. A thread
// takes one channel of one point, so a warp's loads are contiguous.
#pragma once

#include "cuda/launch.h"
#include "cuda/quad.h"

#define JAXDENSE_LAMBDA __device__

namespace jaxdense::cuda {

using Context = cudaStream_t;

template <class Real>
struct Channels {
  using V = Real;
  int64_t first;

  JAXDENSE_FORMULA V Get(View from) const { return LoadOne<Real>(from, first); }
  JAXDENSE_FORMULA void Set(View to, V value) const { StoreOne(to, first, value); }
  static JAXDENSE_FORMULA V GetOne(View from) { return LoadOne<Real>(from, 0); }

  JAXDENSE_FORMULA V GetShifted(View from, int64_t shift, int64_t channels) const {
    return first + shift >= 0 && first + shift < channels ? Get(from + shift) : 0;
  }

  template <class Body>
  JAXDENSE_FORMULA void ForEach(const Body& body) const {
    body(*this);
  }
};

template <class Real, class Body>
struct AtPoints {
  Body body;
  int64_t channels;

  JAXDENSE_FORMULA void operator()(int64_t group, int64_t item) const {
    body(group, item / channels, Channels<Real>{item % channels});
  }
};

template <class Real, class Body>
void ForEachPoint(Context stream, int64_t groups, int64_t points, int64_t channels, double, const Body& body) {
  LaunchItems(AtPoints<Real, Body>{body, channels}, groups, points * channels, stream);
}

}  // namespace jaxdense::cuda
