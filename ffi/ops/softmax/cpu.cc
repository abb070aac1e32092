#include "cpu/shuffle.h"
#include "cpu/tasks.h"
#include "math/softmax.h"
#include "ops/softmax/op.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

template <class Real>
void SoftmaxOfRow(bool log, Range columns, View x, View y) {
  const auto input = [&](int64_t j, auto count)
                         JAXDENSE_INLINE_LAMBDA { return Load<Real>(x, j, count); };
  const Real largest = MaxOver<Real>(columns, input);
  // A 16-bit y cannot hold the exponentials until their sum is known, so they are taken twice.
  const bool keeps_exponentials = !log && y.dtype == kTypeOf<Real>;
  const Real total = SumOver<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
    __builtin_prefetch((x + (columns.end + j)).data);  // the next row
    const Vec<Real> e = Exp(Masked(input(j, count) - largest, count));
    if (keeps_exponentials) Store(y.as<Real>() + j, e, count);
    return e;
  });
  const Real inverse = 1 / total, log_total = log ? Log(total) : 0;
  ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
    if (keeps_exponentials) return Store(y, j, Load(y.as<Real>() + j, count) * inverse, count);
    const Vec<Real> shifted = Masked(input(j, count) - largest, count);
    Store(y, j, log ? shifted - log_total : Exp(shifted) * inverse, count);
  });
}

}  // namespace

void Run(const SoftmaxArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    ForEachRow<Real>(threads, args, 25, [&](int64_t group, int64_t row) {
      const int64_t offset = row * args.columns;
      SoftmaxOfRow<Real>(args.log, {0, args.columns}, args.x[group] + offset,
                         args.y[group] + offset);
    });
  });
}

void Run(const SoftmaxBackwardArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    ForEachRow<Real>(threads, args, 12, [&](int64_t group, int64_t row) {
      const int64_t offset = row * args.columns;
      const View y = args.y[group] + offset, dy = args.dy[group] + offset;
      const View dx = args.dx[group] + offset;
      const Range columns{0, args.columns};
      const bool log = args.log;
      const Real sum = SumOver<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
        return SoftmaxBackwardTerm(log, Load<Real>(y, j, count), Load<Real>(dy, j, count));
      });
      ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
        Store(dx, j, SoftmaxBackward(log, Load<Real>(y, j, count), Load<Real>(dy, j, count), sum),
              count);
      });
    });
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
