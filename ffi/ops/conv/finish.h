// What the algorithms that are written once have in common.
#pragma once

#include "math/activation.h"
#include "math/portable.h"
#include "ops/conv/op.h"
#include "ops/product/op.h"

namespace jaxdense::JAXDENSE_TARGET {

void Run(const ProductArgs& args, Context context);

// `count` matrices, `size` elements apart, as an operand of a product.
inline Buffer Matrices(View first, int64_t size = 0, uint32_t count = 1) {
  return {first.data, size, count, 1, first.dtype};
}

// a[m, k] b[k, n] for each of their matrices, in the convolution's precision.
inline Factors FactorsFor(const Conv& c, int64_t m, int64_t n, int64_t k, Buffer a, Buffer b) {
  return {a.count, m,      n,           k, a, b, /*transpose_a=*/false, /*transpose_b=*/false,
          c.exact, c.real, /*splits=*/1};
}

// Out of line, since it is eight activations' worth of code.
template <class V>
JAXDENSE_OUTLINED V ActivateAny(Activation activation, ScalarOf<V> coefficient, V z) {
  WithActivation(activation, [&](auto kind) { z = Activate(kind, z, coefficient); });
  return z;
}

// Adds the bias to one point's sums, activates and stores them.
class Outputs {
 public:
  JAXDENSE_FORMULA Outputs(const ConvArgs& args, int64_t group)
      : y_(args.y[group]),
        z_(args.z[group]),
        bias_(args.bias[group]),
        stride_(args.conv.outputs),
        activation_(args.activation) {}

  template <class Lanes, class V>
  JAXDENSE_FORMULA void Finish(const Lanes& lanes, DType type, int64_t point, V sums) const {
    if (bias_) sums += lanes.Get(ViewOf(bias_.as<ScalarOf<V>>()));
    if (z_) lanes.Set(View{z_.data, type} + point * stride_, sums);
    if (activation_.kind != Activation::kIdentity)
      sums = ActivateAny<V>(activation_.kind, activation_.coefficient, sums);
    lanes.Set(View{y_.data, type} + point * stride_, sums);
  }

 private:
  View y_, z_, bias_;
  int64_t stride_;
  ActivationOptions activation_;
};

// to = the sum of `parts` arrays of `size` elements, plus `to` itself if `adds`.
template <class Real>
void SumArrays(Context context, int64_t groups, Buffer from, int64_t parts, int64_t rows,
               int64_t columns, bool adds, Buffer to) {
  ForEachPoint<Real>(context, groups, rows, columns, 4 + 2 * parts,
                     [=] JAXDENSE_LAMBDA(int64_t group, int64_t row, Channels<Real> channels) {
                       const View first = from[group] + row * columns;
                       const View total = to[group] + row * columns;
                       channels.ForEach([&](auto lanes) {
                         auto sum = adds ? lanes.Get(total) : ValuesOf<decltype(lanes)>{};
                         for (int64_t part = 0; part < parts; ++part)
                           sum += lanes.Get(first + part * rows * columns);
                         lanes.Set(total, sum);
                       });
                     });
}

}  // namespace jaxdense::JAXDENSE_TARGET
