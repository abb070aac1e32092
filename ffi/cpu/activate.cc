#include "cpu/activate.h"

#include "math/activation.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

// to[i] = formula(from[i]...). Operands of another type go through a buffer, so that the loop for
// each activation has no branch.
template <class Real, int kInputs, class Formula>
JAXDENSE_INLINE void Map(int64_t size, const View (&from)[kInputs], View to,
                         const Formula& formula) {
  constexpr int64_t kChunk = 512, kWidth = kLanes<Real>;
  alignas(kCacheLine) Real buffers[kInputs][kChunk];
  for (int64_t first = 0; first < size; first += kChunk) {
    const int64_t length = Min(kChunk, size - first);
    const Real* in[kInputs];
    for (int i = 0; i < kInputs; ++i) {
      const bool direct = from[i].dtype == kTypeOf<Real>;
      if (!direct) Convert<Real>(from[i] + first, ViewOf(buffers[i]), length);
      in[i] = direct ? from[i].template as<Real>() + first : buffers[i];
    }
    Real* const out = to.dtype == kTypeOf<Real> ? to.as<Real>() + first : buffers[0];
    const auto at = [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
      return formula(Load(in[0] + j, count), Load(in[kInputs - 1] + j, count));
    };
    int64_t j = 0;
    for (; j + 2 * kWidth <= length; j += 2 * kWidth) {  // two chains hide each other's latency
      const Vec<Real> one = at(j, AllLanes{}), other = at(j + kWidth, AllLanes{});
      Store(out + j, one);
      Store(out + j + kWidth, other);
    }
    for (; j < length; j += kWidth) {
      const int count = Min(kWidth, length - j);
      Store(out + j, at(j, count), count);
    }
    if (out == buffers[0]) Convert<Real>(ViewOf(out), to + first, length);
  }
}

}  // namespace

template <class Real>
void ActivateRun(const ActivationOptions& options, int64_t size, View x, View y) {
  const Real slope = options.coefficient;
  WithActivation(options.kind, [&](auto kind) {
    Map<Real>(size, {x}, y, [=](Vec<Real> x, Vec<Real>) JAXDENSE_INLINE_LAMBDA {
      return Activate(kind, x, slope);
    });
  });
}

template <class Real>
void ActivateRunBackward(const ActivationOptions& options, int64_t size, View x, View dy, View dx) {
  const Real slope = options.coefficient;
  WithActivation(options.kind, [&](auto kind) {
    Map<Real>(size, {x, dy}, dx, [=](Vec<Real> x, Vec<Real> dy) JAXDENSE_INLINE_LAMBDA {
      return ActivateBackward(kind, x, dy, slope);
    });
  });
}

template void ActivateRun<float>(const ActivationOptions&, int64_t, View, View);
template void ActivateRun<double>(const ActivationOptions&, int64_t, View, View);
template void ActivateRunBackward<float>(const ActivationOptions&, int64_t, View, View, View);
template void ActivateRunBackward<double>(const ActivationOptions&, int64_t, View, View, View);

}  // namespace jaxdense::JAXDENSE_TARGET
