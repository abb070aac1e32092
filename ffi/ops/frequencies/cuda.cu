// A thread takes one sine and its cosine, or on the way back one coordinate.
#include "cuda/launch.h"
#include "cuda/quad.h"
#include "ops/frequencies/op.h"

namespace jaxdense::cuda {
namespace {

// The sine and the cosine of 2^f pi x.
template <class Real>
JAXDENSE_FORMULA Pair<Real> Wave(Real x, int f) {
  Pair<Real> wave;
  if constexpr (sizeof(Real) == 8) {
    sincospi(x * Real(1ull << f), &wave.first, &wave.second);
  } else {
    sincospif(x * Real(1ull << f), &wave.first, &wave.second);
  }
  return wave;
}

template <class Real>
struct Encode {
  FrequenciesArgs args;

  JAXDENSE_FORMULA void operator()(int64_t group, int64_t item) const {
    const Pair<Real> wave = Wave(args.x[group].as<Real>()[item / args.count], item % args.count);
    StoreOne(args.y[group], 2 * item, wave.first);
    StoreOne(args.y[group], 2 * item + 1, wave.second);
  }
};

template <class Real>
struct EncodeBackward {
  FrequenciesArgs args;

  JAXDENSE_FORMULA void operator()(int64_t group, int64_t item) const {
    const View dy = args.dy[group] + 2 * args.count * item;
    Real sum = 0;
    for (int f = 0; f < args.count; ++f) {
      const auto [sine, cosine] = Wave(args.x[group].as<Real>()[item], f);
      sum += Real(1ull << f) *
             (LoadOne<Real>(dy, 2 * f) * cosine - LoadOne<Real>(dy, 2 * f + 1) * sine);
    }
    args.dx[group].as<Real>()[item] = Real(3.141592653589793) * sum;
  }
};

}  // namespace

void Run(const FrequenciesArgs& args, cudaStream_t stream) {
  WithReal(args.x.dtype, [&](auto zero) {
    using Real = decltype(zero);
    if (args.dy)
      return LaunchItems(EncodeBackward<Real>{args}, args.groups, args.coordinates, stream);
    LaunchItems(Encode<Real>{args}, args.groups, args.coordinates * args.count, stream);
  });
}

}  // namespace jaxdense::cuda
