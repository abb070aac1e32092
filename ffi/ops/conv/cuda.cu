// implicit_gemm is the product kernel with a source that finds each element in the image.
#include "cuda/epilogues.h"
#include "cuda/product.h"
#include "ops/conv/kernel.h"

namespace jaxdense::cuda {
namespace {

// The matrix [windows, features], which is never stored.
template <class T, bool kInner>
struct WindowSource {
  static constexpr bool kDepthInner = kInner;
  const T* data;
  const Conv& conv;
  bool vectorized;

  JAXDENSE_FORMULA WindowSource(View x, const Conv& conv)
      : data(x.as<T>()),
        conv(conv),
        vectorized(IsAligned(data, 16) && conv.inputs * sizeof(T) % 16 == 0) {}

  JAXDENSE_FORMULA const T* At(int64_t point, int64_t feature) const {
    if (point >= conv.windows.points() || feature >= conv.depth()) return nullptr;
    const uint32_t tap = uint32_t(feature) / uint32_t(conv.inputs);
    const int64_t source = conv.windows.Source(conv.windows.At(point), tap);
    return source < 0 ? nullptr : data + (source - tap) * conv.inputs + feature;
  }
};

// B is the filter, or for the filter gradient dy; either has a column for each output channel.
template <bool kIsFilter>
struct Gathering {
  Conv conv;
  Buffer x, b, bias, y, z;
  ActivationOptions activation;

  template <class T>
  JAXDENSE_FORMULA WindowSource<T, !kIsFilter> A(int64_t group) const {
    return {x[group], conv};
  }
  template <class T>
  JAXDENSE_FORMULA MatrixSource<T, false> B(int64_t group) const {
    return {b[group], b.size / conv.outputs, conv.outputs, conv.outputs};
  }
  template <class Real>
  JAXDENSE_FORMULA ActivationEpilogue<Real> Finish(int64_t group) const {
    return {y[group], z[group], bias[group], conv.outputs, activation};
  }
};

// A thread copies one element, as bits.
template <class T>
struct Unfolding {
  Conv conv;
  View x, to;
  int64_t first;

  JAXDENSE_FORMULA void operator()(int64_t, int64_t item) const {
    const T* from =
        WindowSource<T, true>(x, conv).At(first + item / conv.depth(), item % conv.depth());
    to.as<T>()[item] = from ? *from : T{};
  }
};

}  // namespace

// Each input gathers its own terms, without atomics.
template <class Real>
void FoldAs(const Conv c, View unfolded, Range points, View dx, Context context) {
  const Windows holders = c.windows.Transposed();
  const Range reach = Reach(c.windows, points);
  if (reach.size() <= 0) return;
  const int64_t depth = c.depth();
  ForEachPoint<Real>(context, 1, reach.size(), c.inputs, 40 + 2 * holders.taps(),
                     [=] JAXDENSE_LAMBDA(int64_t, int64_t index, Channels<Real> channels) {
                       const Hits hits(holders, holders.At(reach.begin + index));
                       const View total = dx + (reach.begin + index) * c.inputs;
                       channels.ForEach([&](auto lanes) JAXDENSE_INLINE_LAMBDA {
                         auto sum = lanes.Get(total);
                         hits.ForEach([&](int64_t tap, int64_t point) JAXDENSE_INLINE_LAMBDA {
                           if (point < points.begin || point >= points.end) return;
                           sum +=
                               lanes.Get(ViewOf(unfolded.as<Real>() +
                                                (point - points.begin) * depth + tap * c.inputs));
                         });
                         lanes.Set(total, sum);
                       });
                     });
}

void Fold(const Conv& c, View unfolded, Range points, View dx, cudaStream_t stream) {
  WithReal(c.real, [&](auto zero) { FoldAs<decltype(zero)>(c, unfolded, points, dx, stream); });
}

void Unfold(const Conv& c, View x, Range points, View to, cudaStream_t stream) {
  const auto copy = [&](auto bits) {
    LaunchItems(Unfolding<decltype(bits)>{c, x, to, points.begin}, 1, points.size() * c.depth(),
                stream);
  };
  Is16Bit(x.dtype) ? copy(uint16_t{}) : WithReal(c.real, copy);
}

void ImplicitGemm(const ConvArgs& args, cudaStream_t stream) {
  const Conv& c = args.conv;
  Multiply({c.groups, c.windows.points(), c.outputs, c.depth()}, args.x.dtype, c.exact,
           Gathering<false>{c, args.x, args.w, args.bias, args.y, args.z, args.activation}, stream);
}

void ImplicitGemmFilter(const ConvFilterArgs& args, cudaStream_t stream) {
  const Conv& c = args.conv;
  Multiply({c.groups, c.depth(), c.outputs, c.windows.points(), c.splits, c.scratch}, args.x.dtype,
           c.exact, Gathering<true>{c, args.x, args.dy, {}, args.dw}, stream);
}

}  // namespace jaxdense::cuda
