// A thread takes a quad.
#include "cuda/launch.h"
#include "cuda/quad.h"
#include "math/combine.h"

namespace jaxdense::cuda {
namespace {

template <class Real>
struct Combine {
  CombineArgs args;

  JAXDENSE_FORMULA void operator()(int64_t group, int64_t item) const {
    const Combination<Real> combination(args, group);
    const Place place(4 * item, args.y.size);
    const Quad<Real> a = LoadOr<Real>(args.a[group], place, 0);
    const Quad<Real> b = LoadOr<Real>(args.b[group], place, 0);
    Quad<Real> y;
    JAXDENSE_FOR_QUAD(i) y[i] = combination.Apply(a[i], b[i]);
    Store(args.y[group], place, y);
  }
};

}  // namespace

void Run(const CombineArgs& args, cudaStream_t stream) {
  WithReal(args.real, [&](auto zero) {
    LaunchItems(Combine<decltype(zero)>{args}, args.groups, CeilDiv(args.y.size, 4), stream);
  });
}

}  // namespace jaxdense::cuda
